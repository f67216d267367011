"""Record how values come from each other, so that derivatives can be planned in both directions."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mesh.kernels.basic.batches import weigh
from mesh.kernels.basic.elementwise import add
from mesh.kernels.basic.tree_reduce import tree_reduce
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.nn.columns import Batch, Term, column_pieces, column_sums
from mesh.views.engine.decoding import Decoding
from mesh.views.engine.parameters import Parameters
from mesh.views.engine.plan import Plan
from mesh.views.engine.products import Fixed16Products, Float32Products

Linear = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Value:
    #: Activations have the examples of all shards along their first axis.
    data: Tensor
    #: Whether it depends on anything that is being differentiated.
    varies: bool = False
    edges: tuple["Edge", ...] = ()
    #: Set for a parameter or an input.
    name: str = ""


class Edge(NamedTuple):
    """How a value depends on one source. Both functions plan launches, and leave their argument as it is.

    `jvp` turns the source's tangent into its share of the value's. `vjp` turns the value's gradient into
    its share of the source's. A weight's gradient has two more axes in front: shards, and pieces to reduce.
    """

    source: Value
    jvp: Linear
    vjp: Linear


class Tape:
    """One pass through a model, as its layers see it."""

    def __init__(
        self,
        plan: Plan,
        parameters: Parameters,
        weights: Tensor,
        batch: Batch,
        training: bool,
        wrt: Collection[str] = (),
        precision: str = "fp32",
    ) -> None:
        self.precision = precision
        self.products = (Fixed16Products if precision == "fixed16" else Float32Products)(plan)
        #: Set for a pass over only some of a sequence's positions.
        self.decoding: Decoding | None = None
        self.plan, self.batch, self.training = plan, batch, training
        self.examples = batch.shards * batch.examples
        #: Layers' outputs by name, for those that fork.
        self.outputs: dict[str, Value] = {}
        #: For each tracked statistic, every shard's proposal times its examples.
        self.proposals: dict[str, Tensor] = {}
        self._parameters, self._weights, self._wrt = parameters, weights, wrt
        self._values: list[Value] = []
        self._by_name: dict[str, Value] = {}

    def source(self, name: str, data: Tensor) -> Value:
        self._values.append(Value(data, name in self._wrt, name=name))
        return self._values[-1]

    def parameter(self, name: str) -> Value:
        """One value however often it is asked for, so that a shared weight gets all its gradients."""
        if name not in self._by_name:
            self._by_name[name] = self.source(name, self._parameters.within(self._weights, name))
        return self._by_name[name]

    def result(self, data: Tensor, *edges: Edge | None) -> Value:
        live = tuple(edge for edge in edges if edge and edge.source.varies)
        self._values.append(Value(data, bool(live), live))
        return self._values[-1]

    def tracks(self, name: str) -> bool:
        return self.training and name in self._parameters.tracked

    def propose(self, name: str, by_shard: Tensor) -> None:
        """Give a statistic's next value, with a row for each shard."""
        if self.tracks(name):
            weighed = self.plan.make(
                by_shard, lambda out: weigh(by_shard, self.batch.cursor, self.batch.examples, out)
            )
            self.proposals[name] = weighed.reshape(self.batch.shards, 1, -1)

    def column_sums(
        self, x: Tensor, width: int, term: Term = Term.PLAIN, other: Tensor | None = None
    ) -> Tensor:
        """By shard and piece."""
        shards = self.batch.shards
        out = self.plan.buffer(shards, column_pieces(x.size // shards // width), width)
        self.plan.add(column_sums(term, self.batch, x, other, out))
        return out

    def by_shard(self, pieces: Tensor) -> Tensor:
        """Reduce each shard's pieces into one row."""
        shards, count, *_ = pieces.shape
        if count == 1:
            return pieces.reshape(shards, -1)
        out = self.plan.buffer(shards, pieces.size // shards // count)
        self.plan.add(tree_reduce(pieces.reshape(shards, 1, count, -1), out))
        return out

    def gradients(self, output: Value, gradient: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Plan the backward pass. Yields each source's name and gradient as soon as that is planned."""
        known = {output: gradient}
        for value in reversed(self._values):
            if value.varies and (total := known.pop(value, None)):
                if value.name:
                    yield value.name, total
                for source, _, vjp in value.edges:
                    known[source] = self._sum(known.get(source), vjp(total))

    def tangent(self, output: Value, tangents: Mapping[str, Tensor]) -> Tensor:
        """Plan the forward-mode derivative."""
        known = {value: tangents[value.name] for value in self._values if value.name in tangents}
        for value in self._values:
            for source, jvp, _ in value.edges:
                known[value] = self._sum(known.get(value), jvp(known[source]))
        return known[output]

    def _sum(self, earlier: Tensor | None, later: Tensor) -> Tensor:
        if earlier is None:
            return later
        terms = earlier, later
        if earlier.shape != later.shape:
            # Each use of a weight may cut its gradient into another number of pieces.
            left, right = (self.by_shard(term).reshape(self.batch.shards, 1, -1) for term in terms)
            terms = left, right
        return self.plan.make(terms[1], lambda out: add(*terms, out))
