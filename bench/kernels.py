"""Single kernels against PyTorch's, in one process. Each function returns pairs of rates, ours first."""

import functools
import time
from collections.abc import Callable

import numpy as np
import torch

from bench.works import Trial
from mesh.kernels.core.backend import Backend
from mesh.kernels.core.manifest import Launch
from mesh.kernels.devices import open_backend
from mesh.kernels.fixed16.bricks import brick_words, quantize
from mesh.kernels.fixed16.multiply import multiply
from mesh.kernels.linalg.matmul import matmul
from mesh.kernels.nn.cross_entropy import cross_entropy, mean_of_rows
from mesh.views.inference.sampler import Draws, Sampling

backend_of = functools.cache(open_backend)


def per_second(run: Callable[[], object], wait: Callable[[], object], seconds: float = 0.3) -> float:
    def timed(count: int) -> float:
        wait()
        started = time.perf_counter()
        for _ in range(count):
            run()
        wait()
        return time.perf_counter() - started

    timed(1)
    count = int(seconds / timed(1)) + 1
    return count / timed(count)


def our_rate(backend: Backend, launches: list[Launch]) -> float:
    """On a GPU, both sides put ten calls into a graph, so that the host's speed is no matter."""
    calls = 10 if backend.name == "cuda" else 1
    return calls * per_second(backend.bind(launches * calls), backend.wait)


def their_rate(device: str, call: Callable[[], object]) -> float:
    if device == "cpu":
        return per_second(call, lambda: None)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(10):
            call()
    return 10 * per_second(graph.replay, torch.cuda.synchronize)


def product(device: str, m: int, k: int, n: int) -> Trial:
    """GFLOP/s, on one core or one GPU."""
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.allow_tf32 = False
    backend, a, b, work = backend_of(device), torch.randn(m, k), torch.randn(k, n), 2e-9 * m * k * n
    ours = our_rate(
        backend, [matmul(backend.upload(a.numpy()), backend.upload(b.numpy()), backend.zeros((m, n)))]
    )
    a, b, out = a.to(device), b.to(device), torch.empty(m, n, device=device)
    return ours * work, {"torch.mm": their_rate(device, lambda: torch.mm(a, b, out=out)) * work}


def fixed16_product(device: str, n: int) -> Trial:
    """GFLOP/s, with both factors quantised in each call. The right one lies as a layer's weight does."""
    backend = backend_of(device)
    a, b = (backend.upload(torch.randn(n, n).numpy()) for _ in range(2))
    left, right = (backend.zeros((brick_words(n, n),), np.int32) for _ in range(2))
    launches = [
        quantize(a, left),
        quantize(b.transpose(), right),
        multiply(left, right, n, backend.zeros((n, n))),
    ]
    return our_rate(backend, launches) * 2e-9 * n**3, product(device, n, n, n)[1]


def tensor_cores(n: int = 4096) -> Trial:
    """What a product can reach once it gives up float32."""
    ours, a, work = product("cuda", n, n, n)[0], torch.randn(n, n, device="cuda"), 2e-9 * n**3
    torch.backends.cuda.matmul.allow_tf32, half = True, a.bfloat16()
    return ours, {
        "TF32": their_rate("cuda", lambda: a @ a) * work,
        "bf16": their_rate("cuda", lambda: half @ half) * work,
    }


_compiled_loss = functools.cache(lambda: torch.compile(torch.nn.functional.cross_entropy))


def loss(backward: bool, against_copy: bool = False) -> Trial:
    """Calls a second at 6144 x 12288. A copy reads and writes as much as both passes must."""
    backend, logits = backend_of("cuda"), torch.randn(6144, 12288, device="cuda")
    labels = torch.randint(12288, (6144,))
    x, losses = backend.upload(logits.cpu().numpy()), backend.zeros((6144,))
    gradient = backend.zeros(x.shape) if backward else None
    first = cross_entropy(x, backend.upload(labels.int().numpy()), losses, gradient, 1 / 6144)
    ours = our_rate(backend, [first, *mean_of_rows(losses, backend.zeros((6,)), backend.zeros(()), 1 / 6144)])
    labels, spare = labels.cuda(), torch.empty_like(logits)
    if against_copy:
        return ours, {"copy": their_rate("cuda", lambda: spare.copy_(logits))}
    logits.requires_grad_(backward)

    def call() -> object:
        value = _compiled_loss()(logits, labels)
        return torch.autograd.grad(value, logits) if backward else value

    return ours, {"torch.compile": their_rate("cuda", call)}


def sample() -> Trial:
    """Draws a second from the best 64 of 130,560 logits."""
    backend, logits = backend_of("cuda"), torch.randn(1, 130_560)
    draws = Draws(backend, Sampling(0.8), 130_560)
    ours = our_rate(
        backend, draws.launches(backend.upload(logits.numpy()), None, lambda n: backend.zeros((n,), np.int64))
    )
    logits = logits.cuda()

    def call() -> object:
        values, ids = torch.topk(logits, 64, sorted=False)
        return ids.gather(1, torch.multinomial((values / 0.8).softmax(1), 1))

    return ours, {"graph": their_rate("cuda", call), "eager": per_second(call, torch.cuda.synchronize)}
