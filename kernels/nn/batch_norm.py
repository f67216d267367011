"""Batch normalisation, by the statistics of each shard's real rows. Padding rows become zeros."""

import numpy as np

from mesh.kernels.basic.batches import real_examples
from mesh.kernels.core.jit import F32, I64, F, Team, share
from mesh.kernels.core.manifest import kernel

_BY_SHARD, _WHOLE = "shards * width", "shards * examples * each * width"


@kernel(
    f"blocks({_BY_SHARD})",
    reads={"sums": _BY_SHARD, "spreads": _BY_SHARD, "old_mean": "width", "old_var": "width", "cursor": "4"},
    writes=dict.fromkeys(("mean", "inverse", "new_mean", "new_var"), _BY_SHARD),
    optional=("sums", "spreads", "new_mean", "new_var"),
)
def moments(
    team: Team, sums: F32, spreads: F32, old_mean: F32, old_var: F32, cursor: I64,
    mean: F32, inverse: F32, new_mean: F32, new_var: F32,
    shards: int, examples: int, each: int, width: int, eps: float, momentum: float,
) -> None:  # fmt: skip
    """mean = sums (1 / n); inverse = 1 / sqrt(spreads (1 / n) + eps). Without sums, the old ones serve.

    new = (1 - momentum) old + momentum x, where x is the mean, or spreads / max(n - 1, 1).
    """
    for shard in share(team, shards):
        real = real_examples(cursor, shard, examples) * each
        part = F(1) / F(max(real, 1))
        for j in range(width):
            at = shard * width + j
            mean[at] = sums[at] * part if sums else old_mean[j]
            inverse[at] = F(1) / np.sqrt((spreads[at] * part if sums else old_var[j]) + eps)
            if new_mean:
                new_mean[at] = (F(1) - momentum) * old_mean[j] + momentum * mean[at]
                new_var[at] = (F(1) - momentum) * old_var[j] + momentum * (spreads[at] / F(max(real - 1, 1)))


@kernel(
    f"blocks({_WHOLE})",
    reads={
        "x": _WHOLE,
        "mean": _BY_SHARD,
        "inverse": _BY_SHARD,
        "scale": "width",
        "shift": "width",
        "cursor": "4",
    },
    writes={"standard": _WHOLE, "y": _WHOLE},
)
def normalize(
    team: Team, x: F32, mean: F32, inverse: F32, scale: F32, shift: F32, cursor: I64, standard: F32, y: F32,
    shards: int, examples: int, each: int, width: int,
) -> None:  # fmt: skip
    """standard = (x - mean) inverse; y = standard scale + shift."""
    for example in share(team, shards * examples):
        own, is_real = example // examples * width, real_examples(cursor, example, 1)
        for row in range(example * each, (example + 1) * each):
            at = row * width
            for j in range(width):
                value = (x[at + j] - mean[own + j]) * inverse[own + j]
                standard[at + j] = value if is_real else F(0)
            for j in range(width):
                value = standard[at + j] * scale[j] + shift[j]
                y[at + j] = value if is_real else F(0)


@kernel(
    f"blocks({_WHOLE})",
    reads={"g": _WHOLE, "standard": _WHOLE, "scale": "width", "cursor": "4"}
    | dict.fromkeys(("sums", "dots", "inverse"), _BY_SHARD),
    writes={"out": _WHOLE},
    optional=("sums", "dots"),
)
def derivative(
    team: Team, g: F32, standard: F32, sums: F32, dots: F32, inverse: F32, scale: F32, cursor: I64, out: F32,
    shards: int, examples: int, each: int, width: int,
) -> None:  # fmt: skip
    """out = ((g - sums (1 / n)) - standard (dots (1 / n))) (inverse scale), forward or backward.

    `sums` and `dots` are the column sums of g and of g standard. Fixed statistics have neither.
    """
    for example in share(team, shards * examples):
        shard, is_real = example // examples, real_examples(cursor, example, 1)
        own, part = shard * width, F(1) / F(max(real_examples(cursor, shard, examples) * each, 1))
        for row in range(example * each, (example + 1) * each):
            at = row * width
            if not is_real:
                for j in range(width):
                    out[at + j] = F(0)
            elif sums:
                for j in range(width):
                    value = (g[at + j] - sums[own + j] * part) - standard[at + j] * (dots[own + j] * part)
                    out[at + j] = value * (inverse[own + j] * scale[j])
            else:
                for j in range(width):
                    out[at + j] = g[at + j] * (inverse[own + j] * scale[j])
