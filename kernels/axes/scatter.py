"""Add rows to those that an index names, with no atomics."""

from mesh.kernels.core.jit import F32, I64, Team, share
from mesh.kernels.core.manifest import kernel


@kernel(
    "blocks(outer * count * inner)",
    reads={"x": "outer * count * inner", "targets": "count", "order": "count"},
    writes={"out": "outer * length * inner"},
)
def add_rows(
    team: Team, x: F32, targets: I64, order: I64, out: F32, outer: int, count: int, length: int, inner: int
) -> None:
    """`targets` and `order` are the index's stable sort. So a row gets its terms one by one, in x's order.

    A target outside `out` is passed over.
    """
    own = share(team, outer * count)
    line, first = divmod(own.start, count)
    for _ in own:
        row, place = targets[first], first
        if 0 <= row < length and (first == 0 or targets[first - 1] != row):
            target = out + (line * length + row) * inner
            while place < count and targets[place] == row:
                source = x + (line * count + order[place]) * inner
                for j in range(inner):
                    target[j] += source[j]
                place += 1
        line, first = (line + 1, 0) if first + 1 == count else (line, first + 1)
