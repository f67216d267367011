"""Fit a cubic to sin(pi x), inside the 4 KiB page."""

import math
from collections.abc import Sequence

import numpy as np

from mesh.kernels.basic.statistics import statistics
from mesh.kernels.core.backend import Backend
from mesh.kernels.cpu.compiler import c_callable
from mesh.kernels.cubic import step as cubic
from mesh.kernels.cubic.step import COUNT, DONE, FIRST, LANES, MAX_POSTS, SAMPLES, STEP, WIDTH
from mesh.limits import MAX_SHARDS
from mesh.page import PAGE_BYTES, ViewPage
from mesh.program import Floats, Ready, reduce_on_host
from mesh.tree import Span
from mesh.views.spec.card import card_of
from mesh.views.spec.features import Features, spread
from mesh.views.spec.fingerprint import fingerprint_of
from mesh.views.spec.workload import NativeStep, Post

# Longer than a partner's look at its sockets between two bursts.
_PATIENCE_NS = 1_000_000


class Cubic:
    width = WIDTH
    reduce = staticmethod(reduce_on_host)
    initial_rate = 0.005
    default_shards = None
    default_steps = None
    length: int | None = None
    job = None
    card = card_of(None, Features(shape=(1,)))

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.fingerprint = fingerprint_of("the cubic")
        self.serving, self.fused_loop = self, self
        self._page, memory = backend.mailbox((PAGE_BYTES // 4,), np.float32)
        self.page = ViewPage(memory.data.cast("B"))
        self._order_tensor, order = backend.mailbox((4,), np.int64)
        self._order = order.data
        self._out_tensor, self._out = backend.mailbox((WIDTH,), np.float32)
        self._x = spread(SAMPLES)
        self._y = np.array([_sine(x) for x in self._x.tolist()], np.float32)
        self._samples = backend.upload(np.concatenate([self._x, self._y]))
        self._work = np.empty((MAX_SHARDS + LANES) * WIDTH, np.float32)
        self._native_state = np.array([self._page.address, self._samples.address, self._work.ctypes.data, 0])
        self.reset(1, 0)

    def reset(self, shards: int, first_step: int) -> None:
        backend, page, order = self.backend, self._page, self._order_tensor
        self.page.x[:], self.page.y[:] = self._x, self._y
        self.page.set_batch(LANES * shards)
        self.shards = self._native_state[-1] = shards
        self.burst = max(1, 8192 // shards)
        rows, self._rows = backend.mailbox((shards, WIDTH), np.float32)
        self._rows[:] = -0.0
        self._gradients = backend.bind(
            [cubic.gradients(page, self._samples, order, self._out_tensor, shards)]
        )
        self._apply = backend.bind([cubic.apply(page, rows, order, shards)])
        self._run = backend.bind([cubic.run(page, self._samples, order, shards)])

    def compute(self, step: int, node: Span, out: Floats, ready: Ready | None = None) -> None:
        order = self._order
        order[STEP], order[FIRST], order[COUNT] = step, node[0], node[1] - node[0]
        self._gradients()
        self.backend.wait()
        out[:] = self._out

    def apply(self, step: int, nodes: tuple[Span, ...], parts: Sequence[Floats]) -> bool:
        for node, part in zip(nodes, parts, strict=True):
            self._rows[node[0]] = part
        self._order[STEP] = step
        self._apply()
        self.backend.wait()
        return bool(self._order[DONE])

    def run_alone(self, step: int, count: int) -> int:
        self._order[STEP], self._order[COUNT] = step, count
        self._run()
        self.backend.wait()
        return self._order[DONE]

    def native_step(self) -> NativeStep | None:
        if self.backend.name != "cpu":
            return None
        compute, apply = (c_callable(half).address for half in (cubic.native_compute, cubic.native_apply))
        return NativeStep(compute, apply, self._native_state.ctypes.data)

    def open_trade(self, posts: Sequence[Post]) -> bool:
        if len(posts) > MAX_POSTS:
            return False
        tensors = (
            self._page,
            self._samples,
            self._order_tensor,
            self.backend.upload(np.array(posts, np.int64)),
        )
        self._trade = self.backend.bind([cubic.trade(*tensors, len(posts), self.shards, _PATIENCE_NS)])
        return True

    def trade(self, step: int, count: int) -> int:
        self._order[STEP], self._order[COUNT] = step, count
        self._trade()
        self.backend.wait()
        return self._order[DONE]

    def save(self) -> list[bytes]:
        return [self.page.params.tobytes()]

    def load(self, state: memoryview) -> None:
        self.page.params[:] = np.frombuffer(state, np.float32)

    def predict(self, inputs: Floats) -> Floats:
        return evaluate_cubic(self.page.params, inputs)

    def evaluate(self) -> dict[str, float]:
        return {}

    def weights(self) -> dict[str, Floats]:
        return {"params": self.page.params.copy()}

    def statistics(self) -> dict[str, dict[str, float]]:
        return {"params": statistics(self.backend, [self._page.narrow(0, 0, 4)])[0]}


def evaluate_cubic(params: Floats, x: Floats) -> Floats:
    a, b, c, d = params
    with np.errstate(over="ignore", invalid="ignore"):
        squares = x * x
        y: Floats = ((a + b * x) + c * squares) + d * (squares * x)
    return y


def _sine(x: float) -> float:
    """sin(pi x), folded so that the ends are exactly zero."""
    folded = 1 - x if x > 0.5 else -1 - x if x < -0.5 else x
    return math.sin(math.pi * folded)
