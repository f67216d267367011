"""What lets a causal model take one position at a time: each attention layer's keys and values so far."""

from dataclasses import dataclass, field

from mesh.kernels.basic.elementwise import copy
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.decode.positions import put, take
from mesh.views.engine.plan import Plan


@dataclass(frozen=True)
class Decoding:
    """A pass has one example. It is of the position at `place` or, without one, of the first few."""

    length: int
    place: Tensor | None = None
    cache: dict[str, Tensor] = field(default_factory=dict)

    def rows_of(self, plan: Plan, table: Tensor, count: int) -> Tensor:
        """The pass's own, of a table with a row for each position."""
        rows = table.narrow(0, 0, count)
        return plan.make(rows, lambda out: take(table, self.place, out, *table.shape)) if self.place else rows

    def remember(self, plan: Plan, name: str, rows: Tensor) -> Tensor:
        """Keep the pass's rows. Return those that its queries meet."""
        count, width = rows.shape
        if name not in self.cache:
            self.cache[name] = plan.arena.backend.zeros((self.length, width))
        table = self.cache[name]
        plan.add(
            put(rows, self.place, table, *table.shape)
            if self.place
            else copy(rows, table.narrow(0, 0, count))
        )
        return table if self.place else rows
