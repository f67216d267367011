"""Convolution and transposed convolution, on images of (height, width, channels)."""

from dataclasses import dataclass
from typing import Annotated, Literal

from mesh.kernels.core.tensor import Shape, Tensor
from mesh.kernels.linalg.convolution import Window
from mesh.kernels.linalg.padding import pad, unpad
from mesh.schema import Range
from mesh.views.engine.tape import Edge, Tape, Value
from mesh.views.layers.base import Site, shift_edge
from mesh.views.layers.weighted import Weighted
from mesh.views.spec.features import Size


@dataclass(frozen=True)
class _Windows:
    """Plans the three products between a large and a small image of these shapes."""

    tape: Tape
    large: Shape
    small: Shape
    window: Window

    def convolve(self, large: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        small = self.tape.plan.buffer(self.tape.examples, *self.small)
        self.tape.products.convolve(self.window, large, weight, small, bias)
        return small

    def transposed(self, small: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        large = self.tape.plan.buffer(self.tape.examples, *self.large)
        self.tape.products.spread(self.window, small, weight, large, bias)
        return large

    def weight_grad(self, large: Tensor, small: Tensor) -> Tensor:
        """One image is the layer's input, and the other its output's gradient."""
        return self.tape.products.correlate(self.window, large, small, self.tape.batch.shards)


@dataclass(frozen=True, kw_only=True)
class _Windowed(Weighted):
    filters: Size
    kernel: Annotated[int, Range(1, 255)] = 3
    stride: Annotated[int, Range(1, 32)] = 1
    edges: Literal["zero", "clamp"] = "zero"

    def _extended(self, tape: Tape, x: Value, margin: int) -> tuple[Value, int]:
        """The input with its edges repeated, if they are to be, and by how many pixels."""
        if self.edges == "zero" or not margin:
            return x, 0
        plan, (examples, height, width, channels) = tape.plan, x.data.shape

        def extend(images: Tensor) -> Tensor:
            framed = plan.buffer(examples, height + 2 * margin, width + 2 * margin, channels)
            plan.add(pad(images, framed, margin, margin))
            return framed

        edge = Edge(x, extend, lambda g: plan.make(x.data, lambda out: unpad(g, out, margin, margin)))
        return tape.result(extend(x.data), edge), margin


@dataclass(frozen=True, kw_only=True)
class Conv(_Windowed):
    def fit(self, site: Site) -> Shape:
        channels, taps = site.require_axes("height", "width", "channels")[2], self.kernel**2
        shape = self.kernel, self.kernel, channels, self.filters
        self.declare(site, shape, taps * channels, taps * self.filters, self.filters)
        return self._output(site.shape)

    def forward(self, tape: Tape, x: Value) -> Value:
        small, padding = self._output(x.data.shape[1:]), self.kernel // 2
        (x, margin), (weight, bias) = self._extended(tape, x, padding), self.weight_and_bias(tape)
        windows = _Windows(tape, x.data.shape[1:], small, Window(self.kernel, self.stride, padding - margin))
        y = windows.convolve(x.data, weight.data, bias.data if bias else None)
        return tape.result(
            y,
            shift_edge(tape, bias, y),
            Edge(weight, lambda t: windows.convolve(x.data, t), lambda g: windows.weight_grad(x.data, g)),
            Edge(x, lambda t: windows.convolve(t, weight.data), lambda g: windows.transposed(g, weight.data)),
        )

    def _output(self, shape: Shape) -> Shape:
        return (*((side - self.kernel % 2) // self.stride + 1 for side in shape[:2]), self.filters)


@dataclass(frozen=True, kw_only=True)
class ConvTranspose(_Windowed):
    def fit(self, site: Site) -> Shape:
        channels, taps = site.require_axes("height", "width", "channels")[2], self.kernel**2
        shape = self.kernel, self.kernel, self.filters, channels
        self.declare(site, shape, max(1, taps / self.stride**2) * channels, taps * self.filters, self.filters)
        return self._output(site.shape)

    def forward(self, tape: Tape, x: Value) -> Value:
        large, padding = self._output(x.data.shape[1:]), (self.kernel - 1) // 2
        reach = max(self.kernel - 1 - padding, self.stride - 1 + padding) // self.stride
        (x, margin), (weight, bias) = self._extended(tape, x, reach), self.weight_and_bias(tape)
        offset = padding + margin * self.stride
        windows = _Windows(tape, large, x.data.shape[1:], Window(self.kernel, self.stride, offset))
        y = windows.transposed(x.data, weight.data, bias.data if bias else None)
        return tape.result(
            y,
            shift_edge(tape, bias, y),
            Edge(weight, lambda t: windows.transposed(x.data, t), lambda g: windows.weight_grad(g, x.data)),
            Edge(x, lambda t: windows.transposed(t, weight.data), lambda g: windows.convolve(g, weight.data)),
        )

    def _output(self, shape: Shape) -> Shape:
        return shape[0] * self.stride, shape[1] * self.stride, self.filters
