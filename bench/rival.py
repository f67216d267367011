"""One rank of the PyTorch rival: `python -m bench.rival WORK DEVICE SECONDS RANK WORLD PORT`.

For each line of input, it prints the steps a second of each variant. All are float32 without TF32, with a
fused optimiser and the data on the device. Ranks divide the cores. A lone rank has no DDP around its model.
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as fn

from bench.works import FASHION_TRAIN, TEXT
from mesh.views.data.arrays import idx_labels_beside, read_idx

#: Inputs, targets and the global batch.
Data = tuple[Tensor, Tensor, int]


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(width), heads
        self.inward, self.outward = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.inward(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.outward(
            fn.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.mlp(x)


class Gpt(nn.Module):  # type: ignore[misc]
    def __init__(self, vocabulary: int, context: int, width: int, heads: int, blocks: int) -> None:
        super().__init__()
        self.tokens, self.positions = (
            nn.Embedding(vocabulary, width),
            nn.Parameter(torch.randn(context, width)),
        )
        stack = (Block(width, heads) for _ in range(blocks))
        self.rest = nn.Sequential(*stack, nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, x: Tensor) -> Tensor:
        return self.rest(self.tokens(x) + self.positions).flatten(0, 1)


def model_of(work: str) -> nn.Module:
    if work == "cubic":
        return nn.Linear(4, 1, bias=False)
    if work == "mlp":
        return nn.Sequential(
            nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
        )
    if work == "gpt":
        return Gpt(256, 64, 128, 4, 4)
    convolutions = nn.Conv2d(1, 16, 3, 1, 1), nn.Conv2d(16, 32, 3, 2, 1), nn.Conv2d(32, 32, 3, 2, 1)
    rectified = (part for layer in convolutions for part in (layer, nn.ReLU(inplace=True)))
    return nn.Sequential(*rectified, nn.Flatten(), nn.Linear(1568, 10))


def mlp() -> nn.Module:
    """For our own PyTorch program, whose images are not yet flat."""
    return nn.Sequential(nn.Flatten(), model_of("mlp"))


def data_of(work: str, device: str) -> Data:
    """The rival gets the cubic's powers ready made."""
    if work == "cubic":
        x = torch.linspace(-1, 1, 256, device=device)
        return torch.stack([x**0, x, x**2, x**3], 1), torch.sin(torch.pi * x)[:, None], 64
    if work == "gpt":
        windows = torch.tensor(list(TEXT), device=device).unfold(0, 65, 1)
        return windows[:, :-1], windows[:, 1:], 32
    x = torch.from_numpy(read_idx(FASHION_TRAIN) / np.float32(255)).to(device)
    y = torch.from_numpy(read_idx(idx_labels_beside(FASHION_TRAIN)).astype(np.int64)).to(device)
    return x.reshape(-1, 784) if work == "mlp" else x.reshape(-1, 1, 28, 28), y, 256


def stepper(work: str, variant: str, device: str, data: Data, rank: int, world: int) -> Callable[[], None]:
    (x, y, batch), model = data, model_of(work).to(device)
    model = model.to(memory_format=torch.channels_last) if "channels-last" in variant else model
    if world > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
    if work == "cubic":
        optimizer = torch.optim.SGD(model.parameters(), 0.005, fused=True)
    else:
        kind = torch.optim.AdamW if work == "gpt" else torch.optim.Adam
        optimizer = kind(model.parameters(), fused=True, capturable="graph" in variant)

    def loss(inputs: Tensor, targets: Tensor) -> Tensor:
        return (
            fn.mse_loss(model(inputs), targets)
            if work == "cubic"
            else fn.cross_entropy(model(inputs), targets.flatten())
        )

    loss = torch.compile(loss) if "compiled" in variant else loss

    def step(inputs: Tensor, targets: Tensor) -> None:
        optimizer.zero_grad()
        loss(inputs, targets).backward()
        if work == "gpt":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    def gathered(pick: Tensor) -> tuple[Tensor, Tensor]:
        return x.index_select(0, pick), y.index_select(0, pick)

    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(1))[: len(x) // batch * batch]
    own = order.view(-1, world, batch // world)[:, rank].to(device)
    if work == "cubic":
        batches = itertools.cycle(map(gathered, own))
        return lambda: step(*next(batches))
    picks = itertools.cycle(own)
    if "graph" not in variant:
        return lambda: step(*gathered(next(picks)))
    static, graph = own[0].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(3):
            step(*gathered(static))
        torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step(*gathered(static))

    def replay(_kept_alive: object = (step, gathered)) -> None:
        static.copy_(next(picks))
        graph.replay()

    return replay


def rate(step: Callable[[], None], device: str, seconds: float, world: int) -> float:
    def timed(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            step()
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    timed(10)
    count = torch.tensor(int(seconds * 10 / timed(10)) + 1)
    if world > 1:
        dist.broadcast(count, 0)
    return int(count) / timed(int(count))


def main(work: str, device: str, seconds: float, rank: int, world: int, port: int) -> None:
    torch.set_num_threads(max(1, min(8, len(os.sched_getaffinity(0)) // world)))
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    if world > 1:
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=world)
    modes = ("graph", "compiled graph") if device == "cuda" and world == 1 else ("eager", "compiled")
    layouts = ("", " channels-last") if work == "cnn" else ("",)
    data = data_of(work, device)
    variants = map("".join, itertools.product(modes, layouts))
    steps = {variant: stepper(work, variant, device, data, rank, world) for variant in variants}
    for _ in sys.stdin:
        print(
            json.dumps({name: rate(step, device, seconds, world) for name, step in steps.items()}), flush=True
        )
    if world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]), *map(int, sys.argv[4:]))
