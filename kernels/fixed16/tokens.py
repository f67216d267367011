"""Quantise queries, keys, values or gradients by token, for attention.

A head's tokens lie in tiles of 64, padded with zeros to a pitch of 32, 64 or 128 features. A tile has the
planes hi and lo by token, the same two by feature, the tokens' scales, and their dots.
"""

from typing import NamedTuple

import numpy as np

from mesh.kernels.common.tile import transpose_four
from mesh.kernels.core.jit import F32, I32, F, Team, blocks, fma, inline, pointer_to, share
from mesh.kernels.core.manifest import Launch, kernel
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.kernels.fixed16.codes import halves, largest, scale_of

TILE = 64
PITCHES = 32, 64, 128


class _Pitch(NamedTuple):
    padded: int


def pitch_for(*depths: int) -> int:
    """0 if the heads are too deep."""
    return next((pitch for pitch in PITCHES if pitch >= max(depths)), 0)


def token_words(shape: Shape, pitch: int) -> int:
    examples, heads, tokens, _ = shape
    return examples * heads * blocks(tokens, TILE) * TILE * (pitch + 2)


def tiles_extent(tokens: str) -> str:
    return f"examples * heads * blocks({tokens}, {TILE}) * {TILE} * (pitch + 2)"


def heads_extent(name: str, tokens: str, depth: str) -> str:
    last_head = f"(examples - 1) * {name}_example + (heads - 1) * {name}_head"
    return f"{last_head} + ({tokens} - 1) * {name}_token + {depth}"


def quantize_tokens(x: Tensor, pitch: int, out: Tensor, partner: Tensor | None = None) -> Launch:
    """`x` is (examples, heads, tokens, depth), and its features are neighbours. So is a `partner`.

    A token's dot with its partner is four fma chains, over the quarters of the pitch, added in pairs.
    """
    other = partner or x
    assert other.shape == x.shape and (x.shape[3] == 1 or x.strides[3] == other.strides[3] == 1)
    return _encode(x, partner, out, *x.shape, pitch, *x.strides[:3], *other.strides[:3], tuning=_Pitch(pitch))


@kernel(
    f"examples * heads * blocks(tokens, {TILE})",
    reads={name: heads_extent(name, "tokens", "depth") for name in ("x", "partner")},
    writes={"out": tiles_extent("tokens")},
    optional=("partner",),
    strided=("x", "partner"),
    tunings=tuple(map(_Pitch, PITCHES)),
)
def _encode(
    team: Team, x: F32, partner: F32, out: I32,
    examples: int, heads: int, tokens: int, depth: int, pitch: int,
    x_example: int, x_head: int, x_token: int, partner_example: int, partner_head: int, partner_token: int,
) -> None:  # fmt: skip
    tiles, plane, values = blocks(tokens, TILE), TILE * pitch, team.scratch
    chains = values + pitch
    for item in share(team, examples * heads * tiles):
        example, head, first = item // tiles // heads, item // tiles % heads, item % tiles * TILE
        tile = out + item * TILE * (pitch + 2)
        codes, scales = pointer_to(np.int8, tile), pointer_to(np.float32, tile + plane)
        for token in range(TILE):
            source = x + example * x_example + head * x_head + (first + token) * x_token
            real = depth if first + token < tokens else 0
            for j in range(real):
                values[j] = source[j]
            for j in range(real, pitch + 4):
                values[j] = F(0)
            scales[token], inverse = scale_of(largest(values, pitch))
            highs, lows = codes + token * pitch, codes + plane + token * pitch
            for j in range(pitch):
                highs[j], lows[j] = halves(values[j], inverse, j)
            if partner:
                other = partner + example * partner_example + head * partner_head
                for part in range(4):
                    total = F(0)
                    for j in range(part * pitch >> 2, min(real, (part + 1) * pitch >> 2)):
                        total = fma(values[j], other[(first + token) * partner_token + j], total)
                    chains[part] = total
            scales[TILE + token] = (chains[0] + chains[1]) + (chains[2] + chains[3])
        for half in range(2):
            _turn(tile + half * (plane >> 2), pitch, tile + (2 + half) * (plane >> 2), team.scratch)


@inline
def _turn(by_token: I32, pitch: int, by_feature: I32, spare: F32) -> None:
    """Transpose a plane: first its words, and then the bytes in those."""
    source, words, out = (
        pointer_to(np.float32, by_token),
        pointer_to(np.int32, spare),
        pointer_to(np.int8, by_feature),
    )
    for word in range(0, pitch >> 2, 4):
        for token in range(0, TILE, 4):
            transpose_four(
                source + token * (pitch >> 2) + word, pitch >> 2, spare + word * TILE + token, TILE
            )
    for feature in range(pitch):
        for token in range(TILE):
            out[feature * TILE + token] = np.int8(words[(feature >> 2) * TILE + token] >> 8 * (feature & 3))
