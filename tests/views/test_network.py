"""Networks against PyTorch in float64, and the same bits on every backend and number of peers."""

import hashlib

import numpy as np
import pytest

from mesh.kernels.cpu.backend import CpuBackend
from tests.support.daemons import run
from tests.support.jobs import EXAMPLES, MLP, noise, train_alone, undisturbed, write_job

OPTIMIZERS = [
    {"type": "sgd", "lr": 0.1},
    {"type": "sgd", "lr": 0.05, "momentum": 0.9},
    {"type": "adam", "lr": 0.01, "betas": [0.8, 0.99], "eps": 1e-6},
]


@pytest.mark.needs("torch")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_training_follows_pytorch(tmp_path, device, loss, optimizer):
    """Each batch is the whole set, so the order of examples is no matter."""
    import torch
    from torch import nn

    x = noise(1, 37, 3, 2, 5)
    y = noise(2, 37, 3) if loss == "mse" else noise(2, 37, 3).argmax(axis=1)
    job = write_job(tmp_path, [{"type": "flatten"}, *MLP], loss, x, y, batch=64, optimizer=optimizer)
    twin = nn.Sequential(nn.Flatten(), nn.Linear(30, 40), nn.ReLU(), nn.Linear(40, 3)).double()
    twin.load_state_dict(
        {k: torch.tensor(v) for k, v in train_alone(job, 0).program.serving.weights().items()}
    )
    settings = {key: value for key, value in optimizer.items() if key != "type"}
    stepper = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer["type"]](
        twin.parameters(), **settings
    )
    inputs, targets = torch.tensor(x).double().permute(0, 3, 1, 2), torch.tensor(y)
    measure = nn.MSELoss() if loss == "mse" else nn.CrossEntropyLoss()
    losses = []
    for _ in range(21):
        weights = {name: value.numpy().copy() for name, value in twin.state_dict().items()}
        stepper.zero_grad()
        value = measure(twin(inputs), targets.double() if loss == "mse" else targets)
        value.backward()
        stepper.step()
        losses.append(value.item())
    ours = train_alone(job, 20, device=device)
    np.testing.assert_allclose(ours.page.losses[:20], losses[:20], rtol=1e-4)
    assert ours.program.serving.evaluate()["test_loss"] == pytest.approx(losses[20], rel=1e-4)
    for name, value in ours.program.serving.weights().items():
        np.testing.assert_allclose(value, weights[name], atol=2e-5)


def test_an_epoch_and_an_evaluation_count_each_example_once(tmp_path, device):
    """With zero inputs and rate, an example's loss is its target squared; and these sums are exact."""
    y = np.arange(1, 259, dtype=np.float32)
    still = {"batch": 64, "shards": 7, "optimizer": {"lr": 0}}
    job = write_job(tmp_path, [{"type": "dense", "units": 1}], "mse", np.zeros((258, 1)), y, **still)
    replica = train_alone(job, 10, device=device)
    totals = replica.page.losses[:10].reshape(2, 5).astype(float) * [64, 64, 64, 64, 2]
    assert totals.sum(axis=1).tolist() == [(y * y).sum()] * 2 and (totals[0] != totals[1]).all()
    assert replica.program.serving.evaluate() == {"test_loss": float((y * y).sum()) / 258}


def test_splitting_a_pass_to_save_memory_changes_no_bits(job, monkeypatch):
    whole = undisturbed(job, 12)
    monkeypatch.setattr(CpuBackend, "pass_bytes", 1)
    assert undisturbed(job, 12) == whole


@pytest.mark.parametrize("steps_before", [0, 1, 6])
def test_a_step_that_is_not_finite_changes_nothing(tmp_path, device, steps_before):
    job = write_job(tmp_path, optimizer={"type": "sgd", "lr": 0.1})
    replica = train_alone(job, 0, rates=[(steps_before, 1e30)], device=device)
    while not replica.fault:
        replica.run_alone(100)
    assert steps_before <= replica.step < steps_before + 4
    assert replica.snapshot().digest.hex() == undisturbed(job, replica.step, rates=[(steps_before, 1e30)])


# Each of these was given by an H100 as well. A change to one means a new NUMERICS_VERSION.
@pytest.mark.parametrize(
    ("example", "steps", "digest"),
    [
        ("spirals", 2000, "683ce926a5afcfcd3a435f508cdb10548eca98654a21fcb07c37b04fe39f19ff"),
        pytest.param(
            "fashion_mlp",
            240,
            "ba46331b42b7cb68c834c5adb5b5aa7450a6a3c9831f26afa11a36b228f4d34b",
            marks=pytest.mark.fashion,
        ),
    ],
)
def test_digests_of_short_runs(device, example, steps, digest):
    assert undisturbed(EXAMPLES / f"{example}.toml", steps, device=device) == digest


@pytest.mark.fashion
@pytest.mark.parametrize(
    "devices",
    [
        "cpu,cpu",
        *(pytest.param(d, marks=pytest.mark.slow) for d in ("cpu", "cpu,cpu,cpu")),
        *(pytest.param(d, marks=pytest.mark.gpu) for d in ("cuda", "cuda,cpu")),
    ],
)
def test_ten_epochs_of_fashion_mnist(devices, tmp_path):
    peers = len(devices.split(","))
    result = run(EXAMPLES / "fashion_mlp.toml", "--device", devices, "--peers", peers, "--out", tmp_path)
    assert result["test_accuracy"] >= 0.87
    assert result["digest"] == "28853c360b659ed95faee3b1925b90442a5e85ddf320a22f7ba347f054978ee4"
    weights = hashlib.sha256((tmp_path / "weights.safetensors").read_bytes())
    assert weights.hexdigest() == "ab877de754053759e7309c3b11327d539cdba90a2dd0d919d52e515ed0fc9937"
