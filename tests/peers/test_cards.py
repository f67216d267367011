"""The choice of GPUs, against a made-up driver. No card computes anything here."""

import shutil
import subprocess

import pytest

from mesh.errors import BadValue
from mesh.peers.launch import cards
from mesh.peers.launch.cluster.rendezvous import Cluster
from mesh.peers.launch.cluster.task import Task
from mesh.peers.launch.options import RunOptions
from tests.support.daemons import environment, mesh
from tests.support.tasks import task_maker, torchrun_variables

make_task = pytest.fixture(task_maker)
THREE_CARDS = """
static int started;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 3; return started ? 0 : 3; }
"""
# Once all have shown their cards, they fail, which ends the run.
SHOW = """
import json, os, sys, time
from pathlib import Path
orders = json.loads(os.environ["MESH_ORDERS"])
seen, rank = Path(sys.argv[1]), orders["peer"]["settings"]["rank"]
(seen / f"{rank} {orders['device']} {os.environ['CUDA_VISIBLE_DEVICES']}").touch()
while len(os.listdir(seen)) < int(sys.argv[2]):
    time.sleep(0.02)
sys.exit(1)
"""


@pytest.fixture
def driver(tmp_path):
    """The variables under which a process sees three of four cards."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    command = "cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"
    subprocess.run(command, input=THREE_CARDS, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(tmp_path), cards.VISIBLE: "GPU-a1,GPU-b2,GPU-c3,GPU-unknown"}


@pytest.mark.parametrize(
    ("devices", "count", "chosen"),
    [
        ("cuda,cuda,cuda,cuda,cuda", 4, [0, 1, 2, 3, 0]),
        ("cuda,cpu,auto", 2, [0, None, 1]),
        ("cuda,cuda:0,cuda,cuda:2", 4, [1, 0, 3, 2]),
        ("CUDA:1, cuda:1", 2, [1, 1]),
        ("auto,cuda", 0, [None, None]),
    ],
)
def test_peers_take_the_least_used_cards(devices, count, chosen):
    assert cards.choose_cards(cards.devices_for(devices, None), list(map(str, range(count)))) == chosen


@pytest.mark.parametrize("device", ["cuda:", "cuda:-1", "cuda:x", "cpu:0", "auto:1", "gpu", ""])
def test_a_misspelled_device_is_refused(device):
    with pytest.raises(BadValue, match="expected cpu, cuda, cuda:N or auto"):
        cards.devices_for(f"cpu,{device}", None)


@pytest.mark.parametrize(
    ("visible", "device", "variables"),
    [
        (["4", "5", "6", "7"], "cuda", {cards.VISIBLE: "6,4,5,7"}),
        (["4", "5", "6", "7"], "cuda:3", {cards.VISIBLE: "7,4,5,6"}),
        (["4", "5", "6", "7"], "cpu", {}),
        # Slurm has bound a card to the task.
        (["6"], "auto", {}),
    ],
)
def test_a_task_goes_by_its_local_rank(monkeypatch, visible, device, variables):
    monkeypatch.setattr(cards, "visible_cards", lambda: visible)
    options = RunOptions(None, [device] * 8, cluster=Cluster(Task("slurm", 5, 8, 2, 3, "")))
    assert options.card_variables() == {5: variables}


def test_each_process_sees_its_own_card_first(driver, tmp_path):
    def seen(count, *command):
        (folder := tmp_path / command[0]).mkdir()
        mesh(*command, "--", folder, count, fails=True, env=environment(**driver))
        return sorted(path.name for path in folder.iterdir())

    (script := tmp_path / "show.py").write_text(SHOW)
    assert seen(3, "run", script, "--device=auto,cuda:0,cuda") == [
        "0 auto GPU-b2,GPU-a1,GPU-c3",
        f"1 cuda {driver[cards.VISIBLE]}",
        "2 cuda GPU-c3,GPU-a1,GPU-b2",
    ]
    place = "--rank=0", f"--peers=ipc://{tmp_path}/0", f"--state={tmp_path}/state"
    assert seen(1, "peer", script, *place, "--device=cuda:2") == ["0 cuda GPU-c3,GPU-a1,GPU-b2"]
    refusal = mesh("verify", tmp_path, "--device=cuda:3", fails=True, env=environment(**driver))
    assert "cuda:3: there is no such card; this process sees cuda:0, cuda:1, cuda:2 with" in refusal


def test_a_missing_card_is_refused_before_anything_is_written(tmp_path):
    assert "no such card" in mesh("run", "--device=cpu,cuda:77", "--out", tmp_path / "out", fails=True)
    assert "Ray chooses" in mesh(
        "run", "--device=cuda:0", "--ray=auto", "--out", tmp_path / "out", fails=True
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.no_gpu
@pytest.mark.needs("torch")
def test_a_script_that_is_a_task_takes_its_card_in_init(driver, make_task):
    code = "import ctypes, os; from mesh.torch import init; {}; print(init().card, os.environ[{!r}])"
    for before, printed in (
        ("pass", "0 GPU-b2,GPU-a1,GPU-c3"),
        ("ctypes.CDLL('libcuda.so.1').cuInit(0)", f"1 {driver[cards.VISIBLE]}"),
    ):
        task = make_task(["-c", code.format(before, cards.VISIBLE)], driver | torchrun_variables(1, 2))
        assert (task.end(), task.output.strip()) == (0, printed)
