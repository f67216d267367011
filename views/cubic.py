"""Fit a cubic to sin(pi x), inside the 4 KiB page."""

import math
from collections.abc import Sequence

import numpy as np

from mesh.kernels import NUMERICS_VERSION
from mesh.kernels.basic.statistics import statistics
from mesh.kernels.core.backend import Tier
from mesh.kernels.cubic import step as cubic
from mesh.kernels.cubic.step import COUNT, DONE, FIRST, LANES, MAX_POSTS, SAMPLES, STEP, WIDTH
from mesh.page import PAGE_BYTES, ViewPage
from mesh.program import Floats, Ready, add_by_tree
from mesh.tree import Span
from mesh.views.spec.card import CARD_VERSION, Card
from mesh.views.spec.features import Features, spread

# Longer than a partner's look at its sockets between two bursts.
_PATIENCE_NS = 1_000_000


class Cubic:
    width = WIDTH
    fold = staticmethod(add_by_tree)
    initial_rate = 0.005
    default_shards = None
    default_steps = None
    job = None
    card = Card(CARD_VERSION, NUMERICS_VERSION, None, Features(shape=(1,)))

    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self.facts = {"job": "the cubic"}
        self._page, memory = tier.mailbox((PAGE_BYTES // 4,), np.float32)
        self.page = ViewPage(memory.data.cast("B"))
        self._order_tensor, order = tier.mailbox((4,), np.int64)
        self._order = order.data
        self._out_tensor, self._out = tier.mailbox((WIDTH,), np.float32)
        self._x = spread(SAMPLES)
        self._y = np.array([_sine(x) for x in self._x.tolist()], np.float32)
        self._samples = tier.upload(np.concatenate([self._x, self._y]))
        #: Of the page and the samples, on the device.
        self.addresses = self._page.address, self._samples.address
        self.reset(1, 0)

    def reset(self, shards: int, first_step: int) -> None:
        tier, page, order = self.tier, self._page, self._order_tensor
        self.page.x[:], self.page.y[:] = self._x, self._y
        self.page.set_batch(LANES * shards)
        self.shards = shards
        self.burst = max(1, 8192 // shards)
        rows, self._rows = tier.mailbox((shards, WIDTH), np.float32)
        self._rows[:] = -0.0
        self._sums = tier.bind([cubic.sums(page, self._samples, order, self._out_tensor, shards)])
        self._apply = tier.bind([cubic.apply(page, rows, order, shards)])
        self._run = tier.bind([cubic.run(page, self._samples, order, shards)])

    def compute(self, step: int, node: Span, out: Floats, ready: Ready | None = None) -> None:
        order = self._order
        order[STEP], order[FIRST], order[COUNT] = step, node[0], node[1] - node[0]
        self._sums()
        self.tier.wait()
        out[:] = self._out

    def apply(self, step: int, nodes: tuple[Span, ...], parts: Sequence[Floats]) -> bool:
        for node, part in zip(nodes, parts, strict=True):
            self._rows[node[0]] = part
        self._order[STEP] = step
        self._apply()
        self.tier.wait()
        return bool(self._order[DONE])

    def run_alone(self, step: int, count: int) -> int:
        self._order[STEP], self._order[COUNT] = step, count
        self._run()
        self.tier.wait()
        return self._order[DONE]

    def open_trade(self, posts: Sequence[Sequence[int]]) -> bool:
        """Say where `trade` finds each subtree's words. Returns False if there are too many."""
        if len(posts) > MAX_POSTS:
            return False
        tensors = self._page, self._samples, self._order_tensor, self.tier.upload(np.array(posts, np.int64))
        self._trade = self.tier.bind([cubic.trade(*tensors, len(posts), self.shards, _PATIENCE_NS)])
        return True

    def trade(self, step: int, count: int) -> int:
        """Up to `count` steps in lockstep, without leaving compiled code. Returns the steps done."""
        self._order[STEP], self._order[COUNT] = step, count
        self._trade()
        self.tier.wait()
        return self._order[DONE]

    def save(self) -> bytes:
        return self.page.params.tobytes()

    def load(self, state: memoryview) -> None:
        self.page.params[:] = np.frombuffer(state, np.float32)

    def predict(self, inputs: Floats) -> Floats:
        return evaluate_cubic(self.page.params, inputs)

    def evaluate(self) -> dict[str, float]:
        return {}

    def weights(self) -> dict[str, Floats]:
        return {"params": self.page.params.copy()}

    def statistics(self) -> dict[str, dict[str, float]]:
        return {"params": statistics(self.tier, [self._page.narrow(0, 0, 4)])[0]}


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
