"""What a round needs from a way in which gradients travel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple, Protocol

from xxhash import xxh3_64_intdigest

from mesh.messages import Gradients, WantGradients
from mesh.program import Floats
from mesh.tree import Span


class Path(StrEnum):
    """How a step was taken. All give the same bits, so only a count shows that a fast one is used."""

    ALONE = "alone"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"
    FUSED = "fused"
    CARRIED = "nccl"


@dataclass(frozen=True)
class Assignment:
    """Who computes which shards."""

    #: For each rank that takes part, in order.
    spans: Mapping[int, Span]
    #: Those ranks, but for our own.
    partners: Sequence[int]
    own: Span
    #: The ranks that have no shards since they are on their way out of the rounds.
    retiring: frozenset[int] = frozenset()

    @cached_property
    def layout(self) -> int:
        """Equal on peers that have the same assignment, and never 0."""
        return xxh3_64_intdigest(repr((list(self.spans.items()), sorted(self.retiring))).encode()) | 1


class Gathered(NamedTuple):
    #: Gradients by subtree. Whoever applies them computes any shards that they leave out.
    parts: dict[Span, Floats]
    #: A message of the round from each partner, for its digest.
    headers: Mapping[int, Gradients]
    path: Path
    #: The partners whose work is in the parts.
    sources: Sequence[int]


class Exchange(Protocol):
    """An all-reduce by the fixed tree that never blocks. Any message may be lost."""

    def publish(self, own: Gradients) -> None:
        """Compute our shards into the message's payload, and send them."""

    def take(self, rank: int, gradients: Gradients) -> None:
        """Hold a message of this round or the next."""

    def poll(self, own: Gradients) -> Gathered | list[int]:
        """The round's gradients, or else the ranks whose messages are missing."""

    def ask_again(self, missing: Sequence[int]) -> bool:
        """Ask for this round's messages, if they may have been lost. Return whether to poll again at once."""

    def serve(self, rank: int, want: WantGradients) -> None:
        """Answer a partner's `ask_again`."""

    def blockers(self, missing: Sequence[int]) -> Sequence[int]:
        """The ranks that may be the cause of a wait for `missing`."""
