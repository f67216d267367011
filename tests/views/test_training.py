"""What a job file can ask of training: optimisers, schedules, statistics, freezing and starting weights."""

import json
import math
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

from mesh.errors import BadValue
from mesh.kernels import DeviceError
from mesh.views.programs import load_program
from tests.support.cases import layer
from tests.support.daemons import mesh, run
from tests.support.jobs import MLP, noise, train_alone, undisturbed, write_job

IMAGES, LABELS = noise(1, 37, 6, 4, 3), noise(2, 37, 3).argmax(axis=1)
MIXED = [
    *(layer("conv", filters=4, norm="bssn", bias=False), layer("batch_norm"), layer("relu", name="skip")),
    *(
        layer("max_pool"),
        layer("conv_transpose", filters=4, stride=2, edges="clamp"),
        layer("add", from_="skip"),
    ),
    *(layer("flatten"), layer("dense", units=3, norm="sn")),
]


def cosine(done):
    return (done + 1) / 3 if done < 3 else 0.1 + 0.45 * (1 + math.cos(math.pi * min(1, (done - 3) / 7)))


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("optimizer", "schedule", "factor"),
    [
        ({"type": "sgd", "lr": 0.1, "momentum": 0.5, "weight_decay": 0.1}, {"clip": 0.3}, lambda done: 1),
        (
            {"type": "adam", "lr": 0.01, "weight_decay": 0.1},
            {"schedule": "step", "decay_steps": 5, "gamma": 0.5},
            lambda done: 0.5 ** (done // 5),
        ),
        (
            {"type": "adamw", "lr": 0.01},
            {"schedule": "cosine", "warmup": 3, "decay_steps": 10, "floor": 0.1, "clip": 1},
            cosine,
        ),
        (
            {"type": "adam", "lr": 0.01, "weight_decay": 2},
            {"schedule": "linear", "decay_steps": 10, "no_decay": ["vectors"]},
            lambda done: max(0, 1 - done / 10),
        ),
    ],
)
def test_optimisers_schedules_and_statistics_follow_pytorch(tmp_path, device, optimizer, schedule, factor):
    """Each batch is the whole set, with padding, and the rate changes at step 6."""
    import torch

    from tests.support import twin

    job = write_job(tmp_path, MIXED, x=IMAGES, y=LABELS, batch=64, shards=1, optimizer=optimizer | schedule)
    weights = {k: torch.tensor(v).double() for k, v in train_alone(job, 0).program.serving.weights().items()}
    trained = [value.requires_grad_() for key, value in weights.items() if key.endswith(("weight", "bias"))]
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[optimizer["type"]]
    exempt = [value for value in trained if value.dim() == 1 and "no_decay" in schedule]
    decayed = [value for value in trained if value.dim() > 1 or not exempt]
    groups = [{"params": decayed}, {"params": exempt, "weight_decay": 0}]
    stepper = kind(groups, **{key: value for key, value in optimizer.items() if key != "type"})

    def loss(training):
        logits = twin.forward(MIXED, weights, torch.tensor(IMAGES).double(), training)
        return twin.LOSSES["cross_entropy"](logits, torch.tensor(LABELS))

    for done in range(12):
        for group in stepper.param_groups:
            group["lr"] = (optimizer["lr"] if done < 6 else 0.02) * factor(done)
        stepper.zero_grad()
        loss(True).backward()
        torch.nn.utils.clip_grad_norm_(trained, schedule.get("clip", math.inf))
        stepper.step()
    replica = train_alone(job, 12, rates=[(6, 0.02)], device=device)
    before = b"".join(replica.program.save())
    assert replica.program.serving.evaluate()["test_loss"] == pytest.approx(loss(False).item(), rel=1e-4)
    assert b"".join(replica.program.save()) == before
    for name, value in replica.program.serving.weights().items():
        np.testing.assert_allclose(value, weights[name].detach(), atol=3e-5, err_msg=name)


def test_running_statistics_are_the_mean_of_the_shards_by_examples(tmp_path, device):
    """Ten examples fill shards of 4, 4, 2 and 0. Equal to within 1e-3, each has almost no variance."""
    x, layers = 5 + noise(1, 10, 3, bound=1e-3), [layer("batch_norm", momentum=0.25), *MLP]
    weights = train_alone(
        write_job(tmp_path, layers, x=x, batch=16, shards=4), 1, device=device
    ).program.serving.weights()
    np.testing.assert_allclose(weights["0.running_mean"], 0.25 * x.mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(weights["0.running_var"], 0.75, rtol=1e-6)


@pytest.mark.parametrize("threads", [2, 5])
def test_the_bits_depend_on_neither_threads_nor_peers(tmp_path, threads, device):
    job = write_job(
        tmp_path, [layer("dropout"), *MIXED], x=IMAGES, y=LABELS, batch=16, optimizer={"clip": 0.5}
    )
    digest = undisturbed(job, 7)
    assert undisturbed(job, 7, threads=threads, device=device) == digest
    assert run(job, "--steps", 7, "--peers", threads // 2 + 1, "--device", device)["digest"] == digest


@pytest.mark.needs("torch")
def test_the_weights_load_into_a_sequential(tmp_path):
    import safetensors.torch
    import torch
    from torch import nn

    layers = [
        *(layer("conv", filters=4, stride=2, edges="clamp"), layer("batch_norm"), layer("leaky_relu")),
        *(layer("conv_transpose", filters=2, kernel=4, stride=2), layer("max_pool"), layer("dropout")),
        *(layer("flatten"), layer("dense", units=3)),
    ]
    twin = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2, 1, padding_mode="replicate"), nn.BatchNorm2d(4), nn.LeakyReLU(0.2)),
        *(nn.ConvTranspose2d(4, 2, 4, 2, 1), nn.MaxPool2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(12, 3)),
    )
    run(write_job(tmp_path, layers, x=IMAGES, y=LABELS), "--steps", 9, "--out", tmp_path / "out")
    twin.load_state_dict(safetensors.torch.load_file(tmp_path / "out/weights.safetensors"))
    ours = json.loads(mesh("predict", tmp_path / "out", tmp_path / "data.npz", "--json"))["outputs"]
    np.testing.assert_allclose(
        ours, twin.eval()(torch.tensor(IMAGES).permute(0, 3, 1, 2)).detach(), atol=1e-5
    )


def tuning_job(folder, weights, layers=MLP, **model):
    safetensors.numpy.save_file(weights, folder / "start.safetensors")
    return write_job(
        folder, model={"loss": "cross_entropy", "layers": layers, "weights": "start.safetensors", **model}
    )


def test_fine_tuning_keeps_what_is_frozen_and_sends_nothing_for_it(tmp_path, job, device):
    start = train_alone(job, 5).program.serving.weights()
    tuned = tuning_job(tmp_path, start, [*MLP[:2], layer("dense", units=3, name="head")], freeze=["0"])
    replica = train_alone(tuned, 5, device=device)
    assert replica.program.width == 40 * 3 + 3 + 1
    after, initial = replica.program.serving.weights(), train_alone(tuned, 0).program.serving.weights()
    assert all(after[name].tobytes() == start[name].tobytes() for name in ("0.weight", "0.bias"))
    assert (after["head.weight"] != initial["head.weight"]).any()
    assert run(tuned, "--steps", 5)["digest"] == replica.snapshot().digest.hex()
    other = load_program(tuning_job(tmp_path, start | {"0.bias": start["0.bias"] + 1}), "cpu")
    assert (
        other.fingerprint["model.weights"]
        != load_program(tuning_job(tmp_path, start), "cpu").fingerprint["model.weights"]
    )


@pytest.mark.parametrize(
    ("weights", "model", "words"),
    [
        ({"0.bias": np.zeros(41, np.float32)}, {}, r"'0.bias' as \(41,\), but the model needs \(40,\)"),
        ({"other": np.zeros(1, np.float32)}, {}, "none of the model's names"),
        ({"0.bias": np.full(40, np.nan, np.float32)}, {}, "not finite"),
        ({"0.bias": np.zeros(40, np.float32)}, {"freeze": ["0.wieght"]}, "did you mean '0.weight'"),
        ({"0.bias": np.zeros(40, np.float32)}, {"freeze": ["0", "2"]}, "nothing to train"),
    ],
)
def test_a_bad_start_is_refused(tmp_path, weights, model, words):
    with pytest.raises(BadValue, match=words):
        load_program(tuning_job(tmp_path, weights, **model), "cpu")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"loss": "bce", "y": np.zeros((130, 3))}, "bce_with_logits"),
        ({"loss": "bce_with_logits", "y": np.full((130, 3), 2)}, "from 0 to 1"),
        ({"optimizer": {"schedule": "cosine"}}, "needs `steps`"),
        ({"optimizer": {"schedule": "step"}}, "decay_steps"),
        ({"optimizer": {"gamma": 0.5}}, "optimizer.schedule"),
        ({"layers": [layer("embedding", dim=2), layer("flatten"), *MLP]}, "row 0.*not a whole number"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, keys, words):
    with pytest.raises(BadValue, match=words):
        load_program(write_job(tmp_path, **keys), "cpu")


@pytest.mark.parametrize(("units", "batch"), [(2**31 - 1, 32), (50_000, 2**24)])
def test_too_large_a_model_or_batch_is_a_clear_error(tmp_path, units, batch, device):
    job = write_job(tmp_path, [layer("dense", units=units), *MLP], batch=batch)
    with pytest.raises(DeviceError, match=r"out of (GPU )?memory.*parameters.*more shards"):
        load_program(job, device)


def test_a_convolutions_limit_on_pixels_counts_one_shard(tmp_path):
    def load(shards):
        layers = [layer("conv", filters=1, kernel=63), layer("flatten"), layer("dense", units=3)]
        job = write_job(tmp_path, layers, x=noise(1, 37, 1, 1, 1), y=LABELS, batch=600_000, shards=shards)
        return load_program(job, "cpu")

    assert load(2).job.shards == 2
    with pytest.raises(DeviceError, match=r"over 2\^31 pixels.*more shards"):
        load(1)


def test_a_step_allocates_no_buffer(tmp_path, monkeypatch):
    job = write_job(tmp_path, MIXED, x=noise(1, 37, 40, 40, 3), y=LABELS)
    replica = train_alone(job, 2)
    monkeypatch.setattr(replica.program.backend, "mailbox", None)
    tracemalloc.start()
    try:
        while replica.step < 6:
            replica.run_alone(6)
        assert tracemalloc.get_traced_memory()[1] < 8192
    finally:
        tracemalloc.stop()


def test_status_shows_each_parameters_statistics(make_group, job):
    group = make_group(1, job)
    group[0].init(steps=3)
    group.agree("finished")
    shown = json.loads(mesh("status", "--to", group.endpoints[0], "--parameters", "--json"))["parameters"]
    for name, value in train_alone(job, 3).program.serving.weights().items():
        wanted = value.min(), value.max(), value.mean(), value.std(), np.linalg.norm(value)
        assert list(shown[name].values()) == pytest.approx(wanted, abs=1e-6, rel=1e-5)
    assert "2.bias" in mesh("status", "--to", group.endpoints[0], "--parameters")


def test_weights_in_bfloat16_are_widened(tmp_path, job):
    from ml_dtypes import bfloat16

    narrow = {name: w.astype(bfloat16) for name, w in train_alone(job, 1).program.serving.weights().items()}
    safetensors.numpy.save_file(narrow, tmp_path / "start.safetensors")
    model = {"loss": "cross_entropy", "layers": MLP, "weights": "start.safetensors"}
    for name, value in train_alone(write_job(tmp_path, model=model), 0).program.serving.weights().items():
        assert value.tobytes() == narrow[name].astype(np.float32).tobytes()


@pytest.mark.parametrize(("drop_last", "steps"), [(False, 15), (True, 12)])
def test_epochs_are_the_steps_that_they_come_to(tmp_path, drop_last, steps):
    keys = {"drop_last": drop_last, "optimizer": {"schedule": "linear"}}
    result = run(write_job(tmp_path / "epochs", epochs=3, **keys))
    assert result["step"] == steps
    assert result["digest"] == undisturbed(write_job(tmp_path / "steps", steps=steps, **keys), steps)
