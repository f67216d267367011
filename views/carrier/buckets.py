"""Cut a vector of gradients into buckets, and a bucket into a slice for each peer."""

from typing import NamedTuple

#: Floats from the first number up to, and without, the second.
Stretch = tuple[int, int]

BUCKET_FLOATS = 8 << 20
# A round's launches must fit in the stream's queue, or the host would wait there for the other peers.
_MOST_BUCKETS = 32
_LINE_FLOATS = 32


class Buckets(NamedTuple):
    """A backward pass fills the vector from `split` down to its start. What follows `split` is final last."""

    width: int
    split: int
    least_floats: int

    @property
    def floats(self) -> int:
        """No bucket has more."""
        return _whole_lines(max(self.least_floats, -(-self.width // _MOST_BUCKETS)))

    @property
    def early(self) -> list[Stretch]:
        """Those below `split`, in the order in which they leave."""
        end = self.split // _LINE_FLOATS * _LINE_FLOATS if self.width > self.floats else 0
        return [(max(top - self.floats, 0), top) for top in range(end, 0, -self.floats)]

    @property
    def late(self) -> list[Stretch]:
        """The others, which leave after them."""
        first = max((end for _, end in self.early), default=0)
        return [
            (start, min(start + self.floats, self.width)) for start in range(first, self.width, self.floats)
        ]


def slice_floats(floats: int, peers: int) -> int:
    """The longest slice of a bucket that has so many."""
    return _whole_lines(-(-floats // peers))


def slices(bucket: Stretch, peers: int) -> list[Stretch]:
    """By place. The last ones may be empty."""
    start, end = bucket
    each = slice_floats(end - start, peers)
    return [(min(start + place * each, end), min(start + (place + 1) * each, end)) for place in range(peers)]


def _whole_lines(floats: int) -> int:
    return -(-floats // _LINE_FLOATS) * _LINE_FLOATS
