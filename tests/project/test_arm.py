"""An emulated Arm processor gives the digests that were recorded on x86-64."""

import json
import shutil
import subprocess

import pytest

from mesh.peers.cli.selftest import REFERENCES
from tests.peers.test_cubic import DIGESTS as CUBIC
from tests.peers.test_cubic import STEPS, fnv
from tests.support import arm
from tests.support.cases import CURVES
from tests.support.daemons import environment
from tests.support.jobs import ROOT, undisturbed

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

# The emulator is slow to compile, so these only add to the layers that the jobs below have.
CASES = (
    *(f"{curve} 1031" for curve in CURVES),
    *("dense (70, 260) 132", "conv clamp (5, 13, 11, 16) 36 3 2", "cross_entropy 1031", "gpt"),
    "fixed16 dense (70, 260) 132",
)
_PROCESSOR = """
import platform
from numba.core.registry import cpu_target
from mesh.kernels.common import tile
print(platform.machine(), *cpu_target.target_context.codegen().magic_tuple()[:2])
print(tile.LANES, tile.MOST_VECTORS)
"""
_DIGESTS = """
import gc, sys
gc.disable()
from tests.support.cases import CASES, Trial
print(*(Trial(CASES[name]).digest() for name in sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def python():
    if missing := arm.missing_tools():
        pytest.skip(f"needs Debian's {', '.join(missing)}")
    program = arm.python()

    def run(*arguments):
        command = program, *map(str, arguments)
        done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
        assert not done.returncode, done.stdout + done.stderr
        return done.stdout

    return run


def test_kernels_are_compiled_for_arm_with_neons_tile_and_so_are_those_of_children(python):
    parent = "import subprocess, sys; subprocess.check_call([sys.executable, '-c', sys.argv[1]])"
    machine, triple, processor, *tile = python("-c", parent, _PROCESSOR).split()
    assert machine == triple.split("-")[0] == "aarch64"
    assert (processor, tile) == (arm.PROCESSOR, ["4", "4"])


def test_the_cubic_has_its_published_digests(python, tmp_path):
    python("-m", "mesh", "run", "--steps", STEPS, "--shards", 2, "--peers", 1, "--out", tmp_path)
    page = (tmp_path / "view.bin").read_bytes()
    for name, data in {
        "params": page[:16],
        "samples": page[0x100:0x900],
        "losses": page[0x900:0xD00],
    }.items():
        assert fnv(data) == CUBIC[name][1], name


def test_a_pair_fits_the_cubic_to_this_machines_bits(python):
    result = json.loads(python("-m", "mesh", "run", "--steps", 1000, "--json"))
    assert (result["digest"], len(result["peers"])) == (undisturbed(None, 1000, 2), 2)


def test_layers_give_the_selftests_reference_on_any_peers_and_through_a_kill(python):
    runs = [line.split() for line in python("-m", "mesh", "selftest").splitlines() if line.startswith("cpu")]
    assert [words[0] for words in runs] == ["cpu", "cpu,cpu", "cpu,cpu,cpu", "cpu,cpu"]
    assert {words[-2] for words in runs} == {REFERENCES["layers"]}


def test_a_stored_run_in_fixed16_verifies_and_resumes(python, tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/2/fixed16", tmp_path / "stored")
    job, out, stored = folder / "job.toml", folder / "out", json.loads((folder / "expected.json").read_text())
    assert stored["6"] in python("-m", "mesh", "verify", out, "--job", job)
    result = json.loads(python("-m", "mesh", "run", job, "--steps", 12, "--peers", 1, "--out", out, "--json"))
    assert (result["digest"], result["peers"][0]["counters"]["steps"]) == (stored["12"], 6)


def test_operations_and_their_derivatives_give_the_recorded_bytes(python):
    recorded = json.loads((ROOT / "tests/digests.json").read_text())
    found = dict(zip(CASES, python("-c", _DIGESTS, *CASES).split(), strict=True))
    assert found == {name: recorded[name] for name in CASES}
