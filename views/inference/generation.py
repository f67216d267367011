"""The decode loop: each token joins the context on the device, and only ids come back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from mesh.errors import BadValue
from mesh.kernels.basic.batches import CURSOR_WORDS, VALID
from mesh.kernels.core.backend import Backend
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.decode.sampling import Stop
from mesh.kernels.nn.columns import Batch
from mesh.views.engine.decoding import Decoding
from mesh.views.engine.plan import Arena, Plan
from mesh.views.engine.tape import Tape
from mesh.views.inference.sampler import Draws, Sampling
from mesh.views.layers.attention import Attention
from mesh.views.model.model import Model

_TOKENS_A_YIELD = 32


def generate(
    backend: Backend, model: Model, weights: Tensor, prompt: Sequence[int], settings: Sampling
) -> Iterator[list[int]]:
    """Yields the tokens a few at a time. The model sees the latest that fit its context.

    A model with one row of logits needs a full context, so a short prompt gets padding in front: newlines
    for text, and else token 0. An empty prompt is one such token.
    """
    features = model.features
    (length,), padding = features.shape, ord("\n") if features.tokens == "bytes" else 0
    if strays := [token for token in prompt if not 0 <= token < features.vocabulary]:
        raise BadValue(f"the prompt's token {strays[0]} is outside the vocabulary of {features.vocabulary}")
    shortest = 1 if len(model.output_shape) == 2 else length
    seen = [*[padding] * (shortest - len(prompt)), *prompt[-length:]]
    context = backend.upload(np.array([[*seen, *[padding] * (length - len(seen))]], np.float32))
    draws = Draws(backend, settings, features.vocabulary)
    draws.start_at(len(seen) - 1)
    passes, left = _Passes(backend, model, weights, context, draws), settings.budget
    # Once the context slides, every token has another position, and so other keys and values.
    cached = (
        length - len(seen) + 1 if len(seen) < length and all(layer.decodes for layer in model.layers) else 0
    )
    step = passes.by_position(len(seen) - 1) if cached else passes.whole()
    while draws.stop in (Stop.NONE, Stop.NAN):
        count = min(backend.queue_depth, _TOKENS_A_YIELD, left, cached or left)
        for _ in range(count):
            step()
        tokens = draws.take()
        left -= len(tokens)
        yield tokens
        if cached == count and draws.stop is Stop.NONE:
            step = passes.whole()
        cached = max(0, cached - count)


class _Passes:
    """Each gives a call that draws one token. Both kinds give the same logits, bit for bit."""

    def __init__(
        self, backend: Backend, model: Model, weights: Tensor, context: Tensor, draws: Draws
    ) -> None:
        self._model, self._weights, self._context, self._draws = model, weights, context, draws
        self._backend, cursor = backend, backend.upload((np.arange(CURSOR_WORDS) == VALID).astype(np.int64))
        self._batch = Batch(cursor, 1, 1)

    def whole(self) -> Callable[[], None]:
        return self._drawing(self._tape(None), self._context)

    def by_position(self, known: int) -> Callable[[], None]:
        """First fill the cache for so many positions."""
        decoding, layers = Decoding(self._context.size), self._model.layers
        until = max(
            (place + 1 for place, layer in enumerate(layers) if isinstance(layer, Attention)), default=0
        )
        if known and until:
            self._model.forward(tape := self._tape(decoding), self._context.narrow(1, 0, known), until)
            fill = tape.plan.bind()
            fill()
            self._backend.wait()
        decoding = replace(decoding, place=self._draws.place)
        tape = self._tape(decoding)
        return self._drawing(tape, decoding.rows_of(tape.plan, self._context.reshape(-1, 1), 1))

    def _tape(self, decoding: Decoding | None) -> Tape:
        tape = self._model.tape(Plan(Arena(self._backend)), self._weights, self._batch, training=False)
        tape.decoding = decoding
        return tape

    def _drawing(self, tape: Tape, tokens: Tensor) -> Callable[[], None]:
        plan, logits = tape.plan, self._model.forward(tape, tokens).data
        rows = logits.reshape(-1, self._model.features.vocabulary)
        plan.add(*self._draws.launches(rows, self._context, lambda size: plan.buffer(size, dtype=np.int64)))
        set_up, step = plan.bind_in_two(self._weights.memory)
        set_up()
        self._backend.wait()
        return step
