"""Check a request to sample, and keep the sampler's state on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike

from mesh.errors import BadValue
from mesh.kernels.core.backend import Array, Backend, download
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.decode.sampling import (
    BLOCK_WORDS,
    EMITTED,
    GENERATOR,
    MAGIC,
    MAX_WINDOW,
    PLACE,
    RESULT_MAGIC,
    STATE_MAGIC,
    STOP,
    TOKENS,
    Stop,
    draw,
)
from mesh.kernels.decode.selection import MAX_BEST, select
from mesh.kernels.devices import open_backend
from mesh.schema import Range, parse, plain

_MAX_END_TOKENS = 4


@dataclass(frozen=True)
class _Request:
    #: 0 is greedy.
    temperature: Annotated[float, Range(0, 1e30)] = 1.0
    #: 0 is off.
    top_k: Annotated[int, Range(0, MAX_BEST)] = 0
    #: 1 is off.
    top_p: Annotated[float, Range(1e-30, 1)] = 1.0
    repeat_penalty: Annotated[float, Range(1e-3, 1e3)] = 1.0
    repeat_window: Annotated[int, Range(0, MAX_WINDOW)] = MAX_WINDOW
    seed: Annotated[int, Range(1, 2**32 - 1)] = 1
    end_tokens: Annotated[tuple[int, ...], Range(0, _MAX_END_TOKENS)] = ()
    #: The most tokens to emit.
    budget: Annotated[int, Range(1, 2**62)] = 2**62
    #: How many of the best logits take part.
    candidates: Annotated[int, Range(1, MAX_BEST)] = MAX_BEST


@dataclass(frozen=True)
class Sampling(_Request):
    """The settings of a sampler. Making them raises MeshError for any that is out of range."""

    def __post_init__(self) -> None:
        parse(_Request, plain(self))
        if 0 < self.temperature < 1e-30:
            raise BadValue(f"temperature must be 0 or at least 1e-30, not {self.temperature}")


class Draws:
    """A sampler's two blocks: the state in the device's memory, and the result in the host's."""

    def __init__(
        self, backend: Backend, settings: Sampling, vocabulary: int, state: Array | None = None
    ) -> None:
        if strays := [token for token in settings.end_tokens if token >= vocabulary]:
            raise BadValue(f"the end token {strays[0]} is outside the vocabulary of {vocabulary}")
        self._backend, self._settings = backend, settings
        if state is None:
            state = np.zeros(BLOCK_WORDS, np.int64)
            state[MAGIC], state[GENERATOR] = STATE_MAGIC, settings.seed
        self.state = backend.upload(state.copy())
        #: The context's last place that is filled.
        self.place = self.state.narrow(0, PLACE, 1)
        self._result, self._words = backend.mailbox((BLOCK_WORDS,), np.int64)
        self._words[:], self._taken = state, int(state[EMITTED])
        self._words[MAGIC] = RESULT_MAGIC

    @property
    def stop(self) -> Stop:
        return Stop(self._words[STOP])

    def start_at(self, place: int) -> None:
        self._backend.write(self.place, np.array([place]))

    def launches(
        self, logits: Tensor, context: Tensor | None, buffer: Callable[[int], Tensor]
    ) -> list[Launch]:
        settings, (rows, size) = self._settings, logits.shape
        best = min(settings.candidates, size) if settings.temperature else 1
        selection, keys = select(logits, self.place, best, buffer)
        ends = (*settings.end_tokens, *[-1] * _MAX_END_TOKENS)[:_MAX_END_TOKENS]
        choice = draw(
            *(logits, keys, self.state, self._result, context),
            *(rows, size, best, context.size if context else 0),
            *(settings.temperature and 1 / settings.temperature, settings.top_k, settings.top_p),
            *(settings.repeat_penalty, settings.repeat_window, settings.budget, *ends),
        )
        return [*selection, choice]

    def take(self) -> list[int]:
        """The tokens drawn since the last call, of which there may be up to MAX_WINDOW."""
        self._backend.wait()
        if self._words[MAGIC] != RESULT_MAGIC or self.stop is Stop.BAD_MAGIC:
            raise BadValue("the sampler's state or result block has the wrong magic")
        first, self._taken = self._taken, int(self._words[EMITTED])
        if self.stop is Stop.NAN and first == self._taken:
            raise BadValue(f"a logit for token {first + 1} is NaN")
        return [int(self._words[TOKENS + place % MAX_WINDOW]) for place in range(first, self._taken)]


class Sampler:
    """Draws tokens from rows of logits. `state` is what `save` returned, to go on from there."""

    def __init__(
        self,
        vocabulary: int,
        settings: Sampling | None = None,
        *,
        device: str = "cpu",
        state: bytes | None = None,
    ) -> None:
        if not isinstance(vocabulary, int) or not 1 <= vocabulary <= 2**24:
            raise BadValue(f"the vocabulary must be from 1 to {2**24}, not {vocabulary!r}")
        words = None if state is None else _checked(state)
        self._backend = backend = open_backend(device)
        self._draws = Draws(backend, settings or Sampling(), vocabulary, words)
        self._logits = backend.zeros((1, vocabulary))
        self._run = backend.bind(
            self._draws.launches(self._logits, None, lambda size: backend.zeros((size,), np.int64))
        )

    @property
    def stopped(self) -> bool:
        """Whether an end token was drawn, or the budget is spent."""
        return self._draws.stop is not Stop.NONE

    def draw(self, logits: ArrayLike) -> int:
        row = np.asarray(logits, np.float32)
        if row.shape != self._logits.shape[1:]:
            raise BadValue(f"the logits have shape {row.shape}, not {self._logits.shape[1:]}")
        if (is_nan := np.isnan(row)).any():
            raise BadValue(f"logit {is_nan.argmax()} is NaN")
        if self.stopped:
            raise BadValue("the sampler has stopped, at an end token or at its budget")
        self._backend.write(self._logits, row)
        self._run()
        return self._draws.take()[0]

    def save(self) -> bytes:
        return download(self._backend, self._draws.state).tobytes()


def _checked(state: bytes) -> Array:
    if len(state) != 8 * BLOCK_WORDS or (words := np.frombuffer(state, np.int64))[MAGIC] != STATE_MAGIC:
        raise BadValue("the sampler's state has the wrong magic or length")
    if words[1:].min() < 0 or words.view(np.uint64)[1:].max() >= 2**62 or words[STOP] > Stop.BUDGET:
        raise BadValue("the sampler's state is damaged")
    if not 0 < words[GENERATOR] < 2**32:
        raise BadValue("the sampler's state is damaged: its generator is 0, or has over 32 bits")
    return words
