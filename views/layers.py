"""Layers. A layer's fields are its keys in a job file, and its methods add launches to a plan."""

import math
from dataclasses import dataclass
from typing import ClassVar

from mesh.errors import BadValue
from mesh.kernels.activations import relu, relu_backward
from mesh.kernels.matmul import matmul
from mesh.kernels.tensor import Shape, Tensor
from mesh.kernels.transpose import transpose
from mesh.views.features import Size
from mesh.views.layout import Parameter
from mesh.views.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Layer:
    #: Whether the weights before this layer should start as He's and not as Xavier's.
    is_rectifier: ClassVar[bool] = False

    name: str

    def output_shape(self, shape: Shape) -> Shape:
        """Of one example. Raises BadValue for an input that does not fit."""
        return shape

    def parameters(self, shape: Shape, before_rectifier: bool) -> list[Parameter]:
        return []

    def forward(self, plan: Plan, x: Tensor) -> Tensor:
        raise NotImplementedError

    def weight_gradients(self, plan: Plan, x: Tensor, dy: Tensor) -> None:
        """Write each shard's gradient of each parameter."""

    def input_gradient(self, plan: Plan, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Dense(Layer):
    """The weight is kept as inputs x units, so that two of the three products read it along its rows."""

    units: Size
    bias: bool = True

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) != 1:
            raise BadValue(f"it takes a flat input such as {(math.prod(shape),)}, not {shape}; add a flatten")
        return (self.units,)

    def parameters(self, shape: Shape, before_rectifier: bool) -> list[Parameter]:
        inputs = shape[-1]
        bound = math.sqrt(6 / (inputs if before_rectifier else inputs + self.units))
        weight = Parameter(f"{self.name}.weight", (inputs, self.units), bound, torch_axes=(1, 0))
        return [weight, Parameter(f"{self.name}.bias", (self.units,))] if self.bias else [weight]

    def forward(self, plan: Plan, x: Tensor) -> Tensor:
        y = plan.buffer(plan.examples, self.units)
        bias = plan.parameter(f"{self.name}.bias") if self.bias else None
        plan.add(matmul(x, plan.parameter(f"{self.name}.weight"), y, bias))
        return y

    def weight_gradients(self, plan: Plan, x: Tensor, dy: Tensor) -> None:
        x, dy = x.reshape(plan.shards, plan.rows, -1), dy.reshape(plan.shards, plan.rows, -1)
        plan.add(matmul(x.transpose(), dy, plan.gradient(f"{self.name}.weight")))
        if self.bias:
            ones = plan.one.broadcast(plan.shards, 1, plan.rows)
            plan.add(matmul(ones, dy, plan.gradient(f"{self.name}.bias").reshape_rows(1, -1)))

    def input_gradient(self, plan: Plan, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
        dx = plan.buffer(*x.shape)
        plan.add(matmul(dy, plan.parameter(f"{self.name}.weight").transpose(), dx))
        return dx


@dataclass(frozen=True, kw_only=True)
class Relu(Layer):
    is_rectifier = True

    def forward(self, plan: Plan, x: Tensor) -> Tensor:
        y = plan.buffer(*x.shape)
        plan.add(relu(x, y))
        return y

    def input_gradient(self, plan: Plan, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
        dx = plan.buffer(*x.shape)
        plan.add(relu_backward(y, dy, dx))
        return dx


@dataclass(frozen=True, kw_only=True)
class Flatten(Layer):
    """An image, which we keep as H, W, C, is flattened in PyTorch's order: C, H, W."""

    def output_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape),)

    def forward(self, plan: Plan, x: Tensor) -> Tensor:
        if len(x.shape) != 4 or x.shape[3] == 1:
            return x.reshape(plan.examples, -1)
        y = plan.buffer(plan.examples, x.size // plan.examples)
        plan.add(transpose(x.reshape(plan.examples, -1, x.shape[3]), y))
        return y

    def input_gradient(self, plan: Plan, x: Tensor, y: Tensor, dy: Tensor) -> Tensor:
        if len(x.shape) != 4 or x.shape[3] == 1:
            return dy.reshape(*x.shape)
        dx = plan.buffer(*x.shape)
        plan.add(transpose(dy.reshape(plan.examples, x.shape[3], -1), dx))
        return dx


LAYERS: dict[str, type[Layer]] = {"dense": Dense, "relu": Relu, "flatten": Flatten}
