"""In exact mode, peers may differ in their devices and threads, and any machine confirms a run."""

import json
import shutil

import numpy as np
import pytest
import torch

from mesh.errors import BadValue
from mesh.peers.cli.verify import verify
from mesh.torch import NotExact, exact, join
from mesh.views.programs import load_program
from mesh.views.pytorch.exact.dispatch import is_exact
from tests.pytorch.torch_jobs import loaded, torch_job
from tests.support.fleet import finish
from tests.support.jobs import MLP, ROOT, train_alone, write_job

SCRIPT = ROOT / "tests/pytorch/scripts/portable.py"
SCRIPTS_DIGEST = "4a58cfcec43ec73f7fcb3024859c84608b2023f09335a4b7c8fb51955ff29052"

GPT2 = """
import sys
import torch, transformers
from mesh.torch import exact, init, join, model_loss

with exact(seed=1):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    model, ids = model.train().to(init().device), torch.randint(1000, (12, 24))
    labels = ids.masked_fill(torch.arange(24) > 9 + torch.arange(12)[:, None], -100)
    rows = torch.utils.data.StackDataset(input_ids=ids, labels=labels)
    optimizer, loss = torch.optim.AdamW(model.parameters(), 1e-4), model_loss(model)
    for step in join(model, optimizer, rows, batch=4, shards=2, steps=6, out=sys.argv[1]):
        step.backward(loss)
        optimizer.step()
"""


def test_unlike_peers_have_a_lone_ones_digest_through_a_kill(tmp_path, make_fleet, device):
    fleet = make_fleet(2, SCRIPT, tmp_path / "out", device=[device, "cpu"], threads=[1, 2])
    fleet.through_a_kill(6).wait()
    assert not any("mismatch" in fleet.log(rank) for rank in fleet.ranks)
    said = finish("verify", fleet.state(0), "--device", "cpu", "--json", folder=tmp_path)
    replay = json.loads(said.splitlines()[-1])
    assert (replay["step"], replay["device"], replay["digest"]) == (12, "cpu", SCRIPTS_DIGEST)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.needs("transformers")
def test_distilgpt2s_architecture_has_a_lone_cpus_weights_in_a_mixed_pair(tmp_path, make_fleet, device):
    (script := tmp_path / "train.py").write_text(GPT2)
    make_fleet(1, script, tmp_path / "one", threads=2).begin().wait()
    make_fleet(2, script, tmp_path / "two", device=[device, "cpu"]).through_a_kill(2).wait()
    assert len({(tmp_path / name / "weights.safetensors").read_bytes() for name in ("one", "two")}) == 1


def test_a_stored_job_verifies_resumes_and_predicts_on_any_machine(tmp_path, device):
    folder = shutil.copytree(ROOT / "tests/stored/2/exact", tmp_path / "stored")
    job, stored = folder / "job.toml", json.loads((folder / "digests.json").read_text())
    assert verify(folder / "out", job, device)["digest"] == stored["6"]
    options = "--peers", 1, "--threads", 2, "--device", device, "--out", "out", "--json"
    resumed = json.loads(finish("run", job, "--steps", 12, *options, folder=folder).splitlines()[-1])
    assert resumed["digest"] == stored["12"] and resumed["peers"][0]["counters"]["steps"] == 6

    np.save(folder / "x.npy", x := np.linspace(-2, 2, 35, dtype=np.float32).reshape(5, 7))
    said = finish("predict", "out", "x.npy", "--device", device, "--json", folder=folder)
    weights = pytest.importorskip("safetensors.numpy").load_file(folder / "out/weights.safetensors")
    with exact():
        expected = loaded(folder / "model.py", weights).eval()(torch.tensor(x))
    assert np.array(json.loads(said)["outputs"], np.float32).tolist() == expected.tolist()


def test_a_job_runs_its_code_in_exact_mode_and_leaves_the_caller_outside(tmp_path):
    job = torch_job(tmp_path / "job", model={"exact": True})
    assert len({train_alone(job, 3, threads=count).snapshot().digest for count in (1, 2)}) == 1
    assert not is_exact()
    source = """class build(nn.Linear):
    def __init__(self): super().__init__(7, 3)
    def forward(self, x): return x.lgamma()"""
    with pytest.raises(NotExact, match=r"aten.lgamma, at .*model.py, line 5"):
        load_program(torch_job(tmp_path / "other", source, model={"exact": True}), "cpu")
    layers = write_job(tmp_path / "layers", model={"loss": "mse", "layers": MLP, "exact": True})
    with pytest.raises(BadValue, match=r"model\.exact is for model\.torch"):
        load_program(layers, "cpu")


def test_a_job_in_fixed16_trains_and_predicts_in_it(tmp_path, device):
    source = "def build(): return nn.Sequential(nn.Linear(7, 40), nn.GELU(), nn.Linear(40, 3))"
    job = torch_job(tmp_path, source, model={"exact": True}, precision="fixed16")
    result = json.loads(
        finish(
            "run", job, "--steps", 4, "--device", device, "--out", "out", "--json", folder=tmp_path
        ).splitlines()[-1]
    )
    assert result["digest"] == train_alone(job, 4).snapshot().digest.hex()
    np.save(tmp_path / "x.npy", x := np.linspace(-2, 2, 35, dtype=np.float32).reshape(5, 7))
    outputs = json.loads(finish("predict", "out", "x.npy", "--json", folder=tmp_path))["outputs"]
    weights = pytest.importorskip("safetensors.numpy").load_file(tmp_path / "out/weights.safetensors")
    for precision in ("fp32", "fixed16"):
        with exact(precision=precision):
            expected = loaded(tmp_path / "model.py", weights)(torch.tensor(x)).tolist()
        assert (np.array(outputs, np.float32).tolist() == expected) == (precision == "fixed16")
    with pytest.raises(BadValue, match=r"fixed16 needs model\.exact"):
        load_program(torch_job(tmp_path / "plain", precision="fixed16"), "cpu")


def test_a_loop_cannot_leave_the_mode_that_it_was_made_in():
    with exact():
        loop = join(model := torch.nn.Linear(1, 1), torch.optim.SGD(model.parameters()), steps=1)
    with pytest.raises(BadValue, match="must both be inside"):
        next(iter(loop))
