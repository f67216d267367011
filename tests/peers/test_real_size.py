"""GPT-2 small as layers, 163M parameters, with default options."""

import json

import numpy as np
import psutil
import pytest

from mesh.peers import Client
from tests.support.daemons import eventually, launched
from tests.support.jobs import toml, undisturbed

STEPS = 30
BLOCK = [
    *(
        {"type": "layer_norm"},
        {"type": "attention", "heads": 12},
        {"type": "add", "from": "input", "name": "a"},
    ),
    *({"type": "layer_norm"}, {"type": "dense", "units": 3072}, {"type": "gelu"}),
    *({"type": "dense", "units": 768}, {"type": "add", "from": "a"}),
]
LAYERS = [
    *({"type": "embedding", "dim": 768}, {"type": "position_embedding"}),
    {"type": "repeat", "name": "b", "times": 12, "layers": BLOCK},
    *({"type": "layer_norm"}, {"type": "dense", "units": 50304}),
]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "options", [(), ("--on-loss", "cover"), ("--link", "nccl")], ids=["default", "cover", "nccl"]
)
def test_a_pair_takes_a_rate_and_a_kill_and_reports_the_lone_peers_digest(tmp_path, options):
    np.save(tmp_path / "tokens.npy", (np.random.default_rng(0).zipf(1.2, 1 << 21) % 50257).astype(np.uint16))
    fields = {
        "batch": 16,
        "shards": 2,
        "steps": STEPS,
        "data": {"train": "tokens.npy", "context": 1024, "vocabulary": 50304, "holdout": 0.002},
        "model": {"loss": "cross_entropy", "layers": LAYERS},
        "optimizer": {"type": "adamw", "lr": 0.0003, "clip": 1.0},
    }
    (job := tmp_path / "job.toml").write_text("".join(f"{k} = {toml(v)}\n" for k, v in fields.items()))
    with launched(job, "--device", "cuda", "--out", tmp_path / "out", *options, past=3) as (
        launcher,
        client,
        _,
    ):
        rates = [(client.set_lr(0.0001), 0.0001)]
        status = eventually(lambda: (s := client.status())["step"] > rates[0][0] + 2 and s)
        assert status["counters"]["timeouts"] == 0 and status["step"] < STEPS
        psutil.Process(Client(status["peers"][1]).status()["pid"]).kill()
        output, log = launcher.communicate()
    print(status, rates, log, output, sep="\n")
    result = json.loads(output)
    assert (result["step"], result["restarts"], result["unaudited"]) == (STEPS, 1, None)
    assert all(bool(peer["paths"]["nccl"]) == ("nccl" in options) for peer in result["peers"])
    assert result["digest"] == undisturbed(job, STEPS, rates=rates, device="cuda")
    assert (tmp_path / "out/weights.safetensors").stat().st_size > 4 * 160e6
