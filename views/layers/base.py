"""What a layer is: its fields are its keys in a job file, and it has two methods."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from mesh.errors import BadValue
from mesh.kernels.basic.elementwise import copy
from mesh.kernels.core.tensor import Shape, Tensor
from mesh.views.engine.parameters import Parameter
from mesh.views.engine.tape import Edge, Tape, Value


@dataclass
class Site:
    """Where a layer stands in its model. Shapes are those of one example."""

    name: str
    shape: Shape
    #: The output shapes of the layers before it, by name.
    earlier: Mapping[str, Shape]
    before_rectifier: bool
    #: If the input is token ids, how many there are; else 0.
    vocabulary: int
    parameters: list[Parameter] = field(default_factory=list)

    def declare(self, parameter: Parameter) -> None:
        """The parameter's name gets the layer's in front."""
        self.parameters.append(replace(parameter, name=f"{self.name}.{parameter.name}"))

    def require_axes(self, *meanings: str) -> Shape:
        if len(self.shape) != len(meanings):
            raise BadValue(f"it takes the shape ({', '.join(meanings)}), but gets {self.shape}")
        return self.shape


@dataclass(frozen=True, kw_only=True)
class Layer:
    #: Whether the weights before this layer should start as He's and not as Xavier's.
    is_rectifier: ClassVar[bool] = False
    #: Whether that choice looks through this layer to the next.
    is_transparent: ClassVar[bool] = False
    #: Whether it can take a sequence one position at a time, so that generating may use a cache.
    decodes: ClassVar[bool] = False

    name: str

    def fit(self, site: Site) -> Shape:
        """Declare the parameters, and return the output's shape. Raises BadValue if the input misfits."""
        return site.shape

    def forward(self, tape: Tape, x: Value) -> Value:
        """Plan the launches, and return the output with an edge for each thing that it depends on."""
        raise NotImplementedError

    def own(self, tape: Tape, name: str) -> Value:
        return tape.parameter(f"{self.name}.{name}")


def shift_edge(tape: Tape, shift: Value | None, y: Tensor) -> Edge | None:
    """For a parameter that is added to each row of y."""
    if shift is None:
        return None
    width = shift.data.size

    def jvp(tangent: Tensor) -> Tensor:
        repeated = tangent.reshape(width).broadcast(y.size // width)
        return tape.plan.make(y, lambda out: copy(repeated, out.reshape(-1, width)))

    return Edge(shift, jvp, lambda g: tape.column_sums(g, width))
