"""Run every CUDA kernel, to be watched: `compute-sanitizer python -m tests.support.sanitize`.

Each buffer of a plan gets an allocation of its own, so that a stray access cannot land in a neighbour.
"""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from mesh.kernels.catalog import all_variants
from mesh.kernels.core.manifest import KERNELS
from mesh.kernels.devices import open_backend
from mesh.views.api import Sampler, Sampling, Tensors
from mesh.views.cubic import Cubic
from mesh.views.engine.plan import Plan
from mesh.views.inference.saved import SavedNetwork
from mesh.views.programs import load_program
from mesh.views.training import updater
from tests.support.cases import CASES, GPT, UNTWINNED, Trial, layer
from tests.support.jobs import noise, write_job


def settle_apart(plan, launches):
    for memory in {access.tensor.memory for launch in launches for access in launch.accesses}:
        if not memory.device:
            own = plan.arena.backend.zeros((memory.size,), np.uint8).memory
            memory.device, memory.address, memory.owner = own.device, own.address, own
    return launches


def train(device):
    layers = [layer("dense", units=7), layer("batch_norm"), layer("dense", units=3)]
    exempting = {"type": "adamw", "no_decay": ["vectors"]}
    for optimizer in ({"type": "sgd"}, {"type": "sgd", "momentum": 0.5}, {"clip": 0.1}, exempting):
        with tempfile.TemporaryDirectory() as folder:
            network = load_program(write_job(Path(folder), layers, optimizer=optimizer, shards=4), device)
        network.run_alone(0, 1)
        nodes, gradients = ((0, 2), (2, 4)), np.zeros((2, network.width), np.float32)
        for node, out in zip(nodes, gradients, strict=True):
            network.compute(2, node, out)
        assert network.apply(2, nodes, list(gradients))
        network.serving.statistics()
    with tempfile.TemporaryDirectory() as folder:
        data = {"train": "data.npz", "augment": [{"type": "flip"}, {"type": "crop", "pad": 2}]}
        model = {"loss": "cross_entropy", "layers": [layer("flatten"), *layers], "class_weights": "balanced"}
        job = write_job(Path(folder), x=noise(1, 130, 5, 7, 3), data=data, model=model)
        assert load_program(job, device).run_alone(0, 1)


def large_and_generating(device):
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(updater, "_LEAST_IN_PLACE_BYTES", 0):
        np.save(Path(folder, "ids.npy"), np.arange(999) % 11)
        data = {"train": "ids.npy", "vocabulary": 11, "context": 5}
        (backend := open_backend(device)).pass_bytes = 0
        with (
            mock.patch("mesh.views.programs.open_backend", lambda *_: backend),
            mock.patch("mesh.views.training.passes.stretch_rows", lambda *_: 20),
        ):
            network = load_program(write_job(Path(folder), GPT, data=data), device)
            assert network.run_alone(0, 1) and network.checksum()
    card, weights = network.serving.card, network.serving.weights()
    list(SavedNetwork(card.model, card.features, weights, backend).generate([1, 2], Sampling(budget=6)))


def cubic(device):
    program, gradients = Cubic(open_backend(device)), np.zeros(5, np.float32)
    program.reset(3, 0)
    program.compute(0, (0, 3), gradients)
    assert program.apply(0, ((0, 3),), [gradients]) and program.run_alone(1, 300) == 300
    words = program.backend.zeros((2, 5), np.int64)
    program.open_trade([(words[0].address, words[1].address, 0, 3, 1, True)])
    assert program.trade(301, 3) == 3


def exact_mode(device, used):
    """PyTorch's cache of memory would hide a stray access."""
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    import torch
    from torch import nn

    from mesh.torch import exact
    from mesh.views.pytorch.exact import launch

    relaunch = launch._relaunch
    launch._relaunch = lambda made, where: used.add(made.kernel.name) or relaunch(made, where)
    with exact(seed=1):
        images = (
            nn.Conv2d(3, 5, 4, 2, 3),
            nn.BatchNorm2d(5),
            nn.MaxPool2d(3, 2, 1),
            nn.AvgPool2d(2),
            nn.Flatten(2),
        )
        model = nn.Sequential(*images, nn.TransformerEncoderLayer(9, 3, 1030, batch_first=True)).to(device)
        y = model(torch.randn(3, 3, 21, 23, device=device))[[0, 2, 0]].flatten().repeat(9)
        y.log_softmax(0).cumsum(0).sum().backward()
        torch.optim.AdamW(model.parameters()).step()


def main(device="cuda"):
    Plan._settle, backend, used = settle_apart, type(open_backend(device)), set()
    bind = backend.bind
    backend.bind = lambda self, launches: used.update(x.kernel.name for x in launches) or bind(self, launches)
    for case in (CASES | UNTWINNED).values():
        Trial(case, device)
    train(device)
    large_and_generating(device)
    cubic(device)
    for size in (1, 257, 300_001):
        Sampler(size, Sampling(top_k=5, top_p=0.9), device=device).draw(noise(1, size))
    box = noise(2, 2, 3, 5, 7)
    Tensors(device).mix(
        box, box, box, 0.3, box=(1, 2, 3, 5), origins=[(1, 1, 2, 2), (0, 0, 0, 0), (1, 0, 1, 1)]
    )
    exact_mode(device, used)
    all_variants()
    assert used == set(KERNELS), set(KERNELS) - used


if __name__ == "__main__":
    main(*sys.argv[1:])
