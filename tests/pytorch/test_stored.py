"""Stored runs of PyTorch models. tests/stored is never regenerated.

Their bits hold only for the PyTorch build and the CPU that they name, so elsewhere they need only go on.
"""

import contextlib
import dataclasses
import json
import shutil

import numpy as np
import torch
from safetensors.numpy import load_file

from mesh.errors import MeshError
from mesh.peers.cli.verify import verify
from mesh.peers.store.ledger import Ledger
from mesh.peers.store.outdir import history_in, state_folders
from mesh.views.programs import load_program
from mesh.views.pytorch.runtime import Runtime
from mesh.views.spec.fingerprint import EXAMPLES_KEY
from tests.pytorch.torch_jobs import loaded
from tests.support.daemons import run
from tests.support.fleet import finish
from tests.support.jobs import ROOT, train_alone, undisturbed


def bring_here(name, tmp_path):
    """A copy, whose ledgers name its folder and this machine. Also whether they named the latter before."""
    folder = shutil.copytree(ROOT / "tests/stored" / name, tmp_path / "stored")
    with contextlib.closing(Runtime(torch.device("cpu"), 1)) as runtime:
        here = runtime.fingerprint
    is_alike = here.items() <= history_in(folder / "out").run_identity.facts.items()
    for state in state_folders(folder / "out"):
        with contextlib.closing(Ledger(state)) as ledger:
            old = ledger.run_identity()
            job = old.job | ({"script": str(folder / "train.py")} if "script" in old.job else {})
            new = dataclasses.replace(old, facts=old.facts | here, job=job, job_folder=str(folder))
            ledger.write(ledger.hard_state(), len(ledger.entries()), (), new)
    return folder, is_alike


def test_a_run_of_the_first_release_verifies_and_resumes(tmp_path):
    folder, is_alike = bring_here("1/pytorch", tmp_path)
    job, out = folder / "job.toml", folder / "out"
    ours, history = load_program(job, "cpu").fingerprint, history_in(out)
    assert ours == history.run_identity.facts | {EXAMPLES_KEY: ours[EXAMPLES_KEY]}
    try:
        verified = verify(out, job, "cpu")
        assert (verified["step"], verified["digest"]) == (20, history.digests[-1].digest.hex())
    except MeshError as error:
        assert not is_alike and "the first digest that differs" in str(error)
    resumed = run(job, "--steps", 30, "--out", out)
    assert resumed["step"] == 30 and resumed["peers"][0]["counters"]["steps"] == 10
    assert not is_alike or resumed["digest"] == undisturbed(job, 30)
    # From now on, stored runs have this value too.
    stored = history_in(out).run_identity.facts[EXAMPLES_KEY]
    assert stored == "200 of 200 examples with SHA-256 ec8a089cdb03404ace82ce18"


def test_a_run_that_the_first_release_got_wrong_opens_and_says_why_it_cannot_go_on(tmp_path):
    folder, _ = bring_here("1/padded", tmp_path)
    job, weights = folder / "job.toml", (folder / "out/weights.safetensors").read_bytes()
    said = finish("run", job, "--peers", 1, "--steps", 12, "--out", "out", folder=folder, fails=True)
    assert "trained this job wrongly, as shards were weighted by their examples" in said
    stored = load_file(folder / "out/weights.safetensors")

    np.save(folder / "x.npy", x := np.arange(12).reshape(2, 6) % 8)
    outputs = json.loads(finish("predict", "out", "x.npy", "--json", folder=folder))["outputs"]
    expected = loaded(folder / "model.py", stored)(torch.tensor(x)).detach().flatten(1)
    np.testing.assert_allclose(outputs, expected, atol=1e-6)

    job.write_text(job.read_text() + 'weights = "out/weights.safetensors"\n')
    fresh = train_alone(job, 0).program.serving.weights()
    assert all(fresh[name].tobytes() == value.tobytes() for name, value in stored.items())

    finish("export", "out", "--out", "finished", folder=folder)
    for name in ("model.json", "weights.safetensors"):
        (folder / "out" / name).unlink()
    finish("export", "out", "--out", "unfinished", folder=folder)
    for name in ("finished", "unfinished"):
        assert (folder / name / "weights.safetensors").read_bytes() == weights


def test_a_scripts_run_exports_verifies_and_resumes(tmp_path):
    folder, is_alike = bring_here("2/script", tmp_path)
    early = (folder / "out/early.safetensors").read_bytes()
    finish("export", "out", "--weights", "early", "--out", "kept", folder=folder)
    assert (folder / "kept/weights.safetensors").read_bytes() == early
    assert not is_alike or '"step": 6' in finish("verify", "out", "--json", folder=folder)
    (folder / "out/early.safetensors").unlink()
    said = finish(folder / "train.py", "out", folder=folder)
    assert "from the checkpoint of step 6" in said and "turns: 12" in said
    assert (folder / "out/early.safetensors").read_bytes() == early
    finish(folder / "train.py", "whole", folder=folder)
    resumed, whole = (load_file(folder / name / "weights.safetensors") for name in ("out", "whole"))
    for name, value in whole.items():
        np.testing.assert_allclose(resumed[name], value, rtol=0, atol=0 if is_alike else 1e-4)
