"""Small jobs whose data is the same everywhere, and the digests of undisturbed runs."""

import json
from pathlib import Path

import numpy as np

from mesh.kernels.common.counter import uniform
from mesh.log import ControlLog, Entry
from mesh.ops import Op, rate_to_bits
from mesh.state.replica import Replica
from mesh.views.programs import load_program

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
FASHION = Path("/usr/share/datasets/fashion-mnist")
MLP = [{"type": "dense", "units": 40}, {"type": "relu"}, {"type": "dense", "units": 3}]
WIDE = [{"type": "dense", "units": 6000}, *MLP[1:]]


def noise(key, *shape, bound=1.0):
    return uniform(key, int(np.prod(shape)), bound).reshape(shape)


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value)


def write_job(folder, layers=MLP, loss="cross_entropy", x=None, y=None, **keys):
    """By default 130 examples in batches of 32, so an epoch's last batch has fewer examples than shards."""
    folder.mkdir(parents=True, exist_ok=True)
    x = noise(1, 130, 7) if x is None else x
    y = x.reshape(len(x), -1)[:, :3].argmax(axis=1) if y is None else y
    np.savez(folder / "data.npz", x=x, y=y)
    fields = {
        "seed": 1,
        "batch": 32,
        "shards": 5,
        "data": {"train": "data.npz", "test": "data.npz"},
        "model": {"loss": loss, "layers": layers},
    }
    (folder / "job.toml").write_text("".join(f"{k} = {toml(v)}\n" for k, v in (fields | keys).items()))
    return folder / "job.toml"


def train_alone(job, steps, shards=None, rates=(), first_step=0, device="cpu", threads=1):
    """A replica that took every step in this process. `rates` has (step, rate) pairs, in the log's order."""
    program = load_program(job, device, threads)
    log = ControlLog([Entry(Op.INIT, first_step, shards=shards or program.default_shards)])
    for step, rate in rates:
        log.append(Entry(Op.SET_LR, step, rate_bits=rate_to_bits(rate)))
    replica = Replica(program, log)
    replica.reset()
    while replica.step < first_step + steps:
        assert replica.run_alone(first_step + steps), replica.fault
    return replica


def undisturbed(*arguments, **options):
    return train_alone(*arguments, **options).snapshot().digest.hex()
