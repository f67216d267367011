"""Divide shards among peers, along the fixed tree that adds their gradients.

The tree adds neighbours in pairs and carries an odd one up. Seen from the root, that cuts a
run of n shards after the largest power of two below n.
"""

from collections.abc import Collection
from functools import lru_cache

#: Shards from the first number up to, and without, the second.
Span = tuple[int, int]


def children(node: Span) -> tuple[Span, Span]:
    first, end = node
    middle = first + (1 << (end - first - 1).bit_length() - 1)
    return (first, middle), (middle, end)


def share(shards: int, peers: int, place: int) -> Span:
    """The shards of the peer at `place`. With more peers than shards, some get none."""
    return shards * place // peers, shards * (place + 1) // peers


@lru_cache(maxsize=4096)
def subtrees(shards: int, span: Span) -> tuple[Span, ...]:
    """The largest whole subtrees that tile `span`, left to right."""

    def inside(node: Span) -> tuple[Span, ...]:
        if max(node[0], span[0]) >= min(node[1], span[1]):
            return ()
        if span[0] <= node[0] and node[1] <= span[1]:
            return (node,)
        left, right = children(node)
        return inside(left) + inside(right)

    return inside((0, shards))


def most_subtrees(shards: int) -> int:
    """A bound on len(subtrees(shards, span)) for any span."""
    return max(1, 2 * (shards - 1).bit_length() - 2)


def tiling(shards: int, known: Collection[Span]) -> tuple[Span, ...]:
    """Subtrees that tile all shards: those of `known` that serve, and the largest gaps between them."""

    def cover(node: Span) -> tuple[Span, ...]:
        if node in known or not any(node[0] <= first and end <= node[1] for first, end in known):
            return (node,)
        left, right = children(node)
        return cover(left) + cover(right)

    return cover((0, shards))


@lru_cache(maxsize=4096)
def additions(nodes: tuple[Span, ...]) -> tuple[tuple[int, int], ...]:
    """How to reduce a tiling: for each (i, j) in turn, part i += part j. The total ends in part 0."""
    place = {node: index for index, node in enumerate(nodes)}
    steps: list[tuple[int, int]] = []

    def reduce(node: Span) -> int:
        if node in place:
            return place[node]
        left, right = map(reduce, children(node))
        steps.append((left, right))
        return left

    reduce((nodes[0][0], nodes[-1][1]))
    return tuple(steps)
