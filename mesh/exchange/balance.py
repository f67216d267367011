"""Share the shards out by the peers' declared speeds. It is a pure function, so all who have heard agree."""

import heapq
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from mesh.exchange.interface import Assignment
from mesh.messages import Pace
from mesh.tree import Span, share, subtrees

# Peers count as equal below the first ratio of their speeds. From the second on, one may get no shards.
# One that has none comes back below the third.
_UNEVEN, _SLOW, _SLOW_SPARE = 1.3, 2.0, 1.7
_FAR_SLOWER = 8
# A change must bring a step down to this share of its time.
_WORTH_IT = 0.9
#: Less than this in a step is noise, and no round takes less.
_FLOOR_S = 5e-4


class Offer(NamedTuple):
    rank: int
    pace: Pace | None
    is_leaving: bool = False


@lru_cache(maxsize=64)
def assign(shards: int, offers: tuple[Offer, ...], own_rank: int) -> Assignment:
    """The offers are of the ranks that take part, in order."""
    staying = [offer for offer in offers if not offer.is_leaving] or offers
    paces = {offer.rank: offer.pace for offer in staying if offer.pace}
    counts = _balanced(shards, paces) if len(paces) == len(staying) > 1 else None
    counts = counts or _even(shards, [offer.rank for offer in staying])
    ranks = [offer.rank for offer in offers]
    spans = dict(zip(ranks, _spans([counts.get(rank, 0) for rank in ranks]), strict=True))
    partners = [rank for rank in ranks if rank != own_rank]
    return Assignment(spans, partners, spans.get(own_rank, (0, 0)), frozenset(ranks).difference(counts))


def would_help(shards: int, offers: Sequence[Offer], own: Offer) -> bool:
    """Whether a spare should enter the rounds. Without all the figures, it does."""
    paces = {offer.rank: offer.pace for offer in offers if offer.pace and not offer.is_leaving}
    if not (own.pace and paces) or any(not (offer.pace or offer.is_leaving) for offer in offers):
        return True
    if own.rank in assign(shards, tuple(sorted((*offers, own), key=lambda o: o.rank)), own.rank).retiring:
        return False
    quickest = min(paces.values(), key=lambda pace: pace.shard_s)
    is_like_for_like = quickest.is_alone and len(paces) == 1
    is_noise = not is_like_for_like and (own.pace.shard_s - quickest.shard_s) * shards < _FLOOR_S
    if own.pace.shard_s < _SLOW_SPARE * quickest.shard_s or is_noise:
        return True
    joined = dict(sorted({**paces, own.rank: own.pace}.items()))
    present_s = _step_s(shards, _even(shards, list(paces)), paces)
    if not _matters(shards / len(joined), quickest.shard_s, own.pace.shard_s, present_s):
        return True
    with_us, without = (_step_s(shards, _greedy(shards, group), joined) for group in (joined, paces))
    return with_us < _WORTH_IT * without


def exchange_cost(shards: int, spans: Sequence[Span]) -> float:
    """In units of a round in which each peer has one subtree. Each further one is sent once more."""
    return (1 + max(1, *(len(subtrees(shards, span)) for span in spans))) / 2


def _balanced(shards: int, paces: Mapping[int, Pace]) -> dict[int, int] | None:
    """The counts of those who stay in the rounds, or None if an even split is about as good."""
    by_speed = sorted(paces, key=lambda rank: (paces[rank].shard_s, rank))
    quickest_s = paces[by_speed[0]].shard_s
    # Figures from outside the rounds are rough, so they count only if they are far apart, and retire nobody.
    is_rough = any(pace.is_alone for pace in paces.values())
    if paces[by_speed[-1]].shard_s < (_SLOW if is_rough else _UNEVEN) * quickest_s:
        return None
    even = _even(shards, list(paces))
    best, best_s = None, _step_s(shards, even, paces)
    # Where the link is the limit, short computations vary by chance, and any smaller group would be quicker.
    if not _matters(shards / len(paces), quickest_s, paces[by_speed[-1]].shard_s, best_s):
        return None
    goal_s = min(_WORTH_IT * best_s, best_s - _FLOOR_S)
    for kept in range(len(by_speed), 0, -1):
        counts = _greedy(shards, {rank: paces[rank] for rank in sorted(by_speed[:kept])})
        if (step_s := _step_s(shards, counts, paces)) < goal_s:
            best, goal_s = counts, _WORTH_IT * step_s
        if is_rough or paces[by_speed[kept - 1]].shard_s < _SLOW * quickest_s:
            break
    return best


def _matters(shards_each: float, quick_s: float, slow_s: float, step_s: float) -> bool:
    """Whether a difference in speed shows in a step, or is too large to be chance."""
    return (slow_s - quick_s) * shards_each >= (1 - _WORTH_IT) * step_s or slow_s >= _FAR_SLOWER * quick_s


def _even(shards: int, ranks: Sequence[int]) -> dict[int, int]:
    spans = (share(shards, len(ranks), place) for place in range(len(ranks)))
    return {rank: end - first for rank, (first, end) in zip(ranks, spans, strict=True)}


def _greedy(shards: int, paces: Mapping[int, Pace]) -> dict[int, int]:
    """The quickest split in which everybody has a shard, if there are enough."""
    least = int(shards >= len(paces))
    counts = dict.fromkeys(paces, least)
    queue = sorted((pace.update_s + (least + 1) * pace.shard_s, rank) for rank, pace in paces.items())
    for _ in range(shards - least * len(paces)):
        done_s, rank = queue[0]
        counts[rank] += 1
        heapq.heapreplace(queue, (done_s + paces[rank].shard_s, rank))
    return counts


def _step_s(shards: int, counts: Mapping[int, int], paces: Mapping[int, Pace]) -> float:
    """The peer that waits least has measured what an exchange itself takes."""
    busy_s = max(paces[rank].update_s + count * paces[rank].shard_s for rank, count in counts.items())
    if len(counts) == 1:
        return busy_s
    exchange_s = min(pace.exchange_s for pace in paces.values())
    return busy_s + max(_FLOOR_S, exchange_s * exchange_cost(shards, _spans(list(counts.values()))))


def _spans(counts: Sequence[int]) -> list[Span]:
    return [(end - count, end) for count, end in zip(counts, accumulate(counts), strict=True)]
