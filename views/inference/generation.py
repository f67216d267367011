"""The decode loop: each token joins the context on the device, and only ids come back."""

from collections.abc import Iterator, Sequence

import numpy as np

from mesh.errors import BadValue
from mesh.kernels.basic.batches import CURSOR_WORDS, VALID
from mesh.kernels.core.backend import Backend
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.decode.sampling import Stop
from mesh.kernels.nn.columns import Batch
from mesh.views.engine.plan import Arena, Plan
from mesh.views.engine.tape import Tape
from mesh.views.inference.sampler import Draws, Sampling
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
    cursor = backend.upload((np.arange(CURSOR_WORDS) == VALID).astype(np.int64))
    plan, draws = Plan(Arena(backend)), Draws(backend, settings, features.vocabulary)
    draws.start_at(len(seen) - 1)
    logits = model.forward(
        Tape(plan, model.parameters, weights, Batch(cursor, 1, 1), training=False), context
    ).data
    rows = logits.reshape(-1, features.vocabulary)
    plan.add(*draws.launches(rows, context, lambda size: plan.buffer(size, dtype=np.int64)))
    step, left = plan.bind(), settings.budget
    while draws.stop in (Stop.NONE, Stop.NAN):
        for _ in range(min(backend.queue_depth, _TOKENS_A_YIELD, left)):
            step()
        tokens = draws.take()
        left -= len(tokens)
        yield tokens
