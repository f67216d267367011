"""One rank of the PyTorch rival: `python -m bench.rival WORK VARIANT RANK WORLD PORT SECONDS`.

Rank 0 prints its steps a second. Every rank has one thread, and its data in memory as float32.
"""

import itertools
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from bench.works import FASHION_TRAIN
from mesh.views.arrays import idx_labels_beside, read_idx

WARM_UP_STEPS = 50
BATCH = 256


def cubic(rank, world):
    """The same samples as ours, with the powers of x worked out ahead, which only helps the rival."""
    x = torch.linspace(-1, 1, 256)
    powers, y = torch.stack([x**0, x, x**2, x**3], 1), torch.sin(torch.pi * x)[:, None]
    picks = [(8 * torch.arange(32) + step * world + rank) % 256 for step in range(256)]
    model = nn.Linear(4, 1, bias=False)
    batches = itertools.cycle([(powers[pick], y[pick]) for pick in picks])
    return model, nn.MSELoss(), lambda parameters: torch.optim.SGD(parameters, 0.005, fused=True), batches


def mlp(rank, world):
    x = torch.from_numpy(read_idx(FASHION_TRAIN).reshape(-1, 784) / np.float32(255))
    y = torch.from_numpy(read_idx(idx_labels_beside(FASHION_TRAIN)).astype(np.int64))

    def batches():
        generator = torch.Generator().manual_seed(1)
        while True:
            for batch in torch.randperm(len(x), generator=generator).split(BATCH):
                mine = batch.chunk(world)[rank]
                yield x.index_select(0, mine), y.index_select(0, mine)

    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))
    return (
        model,
        nn.CrossEntropyLoss(),
        lambda parameters: torch.optim.Adam(parameters, fused=True),
        batches(),
    )


def main(work, variant, rank, world, port, seconds):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=world)
    model, loss, make_optimizer, batches = {"cubic": cubic, "mlp": mlp}[work](rank, world)
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
    optimizer = make_optimizer(model.parameters())
    if variant == "compiled":
        model = torch.compile(model)

    def time_steps(count):
        started = time.perf_counter()
        for inputs, targets in itertools.islice(batches, count):
            optimizer.zero_grad()
            loss(model(inputs), targets).backward()
            optimizer.step()
        return time.perf_counter() - started

    time_steps(WARM_UP_STEPS)
    count = torch.tensor(int(seconds * WARM_UP_STEPS / time_steps(WARM_UP_STEPS)) + 1)
    dist.broadcast(count, 0)
    elapsed = time_steps(int(count))
    if rank == 0:
        print(int(count) / elapsed)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:6]), float(sys.argv[6]))
