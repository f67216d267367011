"""One rank of DDP for `bench.links`: `python -m bench.links_rival FOLDER WORLD RANK`.

It trains on our job's data, and prints the steps a second and the MB sent a step for each size of bucket.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as fn

from bench.links import BATCH, CABLE, RATE, TIMED_STEPS, WARM_UP_STEPS, WIDTHS, Figures

#: By default the first bucket is small, and so is sent early. No weight is ever split between buckets.
BUCKET_MB = {"DDP": None, "DDP, small buckets": 1, "DDP, one bucket": 1000}


def measure(bucket_mb: int | None, batches: list[tuple[Tensor, Tensor]]) -> Figures:
    def train(steps: int) -> tuple[float, int]:
        for x, y in itertools.islice(feed, steps):
            optimizer.zero_grad()
            fn.cross_entropy(model(x), y).backward()
            optimizer.step()
        return time.perf_counter(), psutil.net_io_counters(pernic=True)[CABLE].bytes_sent

    layers = [part for shape in itertools.pairwise(WIDTHS) for part in (nn.Linear(*shape), nn.ReLU())]
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*layers[:-1]), bucket_cap_mb=bucket_mb, gradient_as_bucket_view=True, static_graph=True
    )
    optimizer, feed = torch.optim.SGD(model.parameters(), RATE, fused=True), itertools.cycle(batches)
    (started, before), (ended, after) = train(WARM_UP_STEPS), train(TIMED_STEPS)
    dist.all_reduce(sent := torch.tensor(after - before))
    return Figures(TIMED_STEPS / (ended - started), int(sent) / dist.get_world_size() / TIMED_STEPS / 1e6)


def main(folder: Path, world: int, rank: int) -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    os.environ["GLOO_SOCKET_IFNAME"] = CABLE
    dist.init_process_group("gloo", init_method=(folder / "rendezvous").as_uri(), rank=rank, world_size=world)
    with np.load(folder / "data.npz") as data:
        x, y = (torch.from_numpy(data[name]).split(BATCH // world)[rank::world] for name in "xy")
    batches = list(zip(x, y, strict=True))
    print(json.dumps({variant: measure(size, batches) for variant, size in BUCKET_MB.items()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
