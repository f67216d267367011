"""Functions of one element, and their derivatives. All are unfused, and a NaN stays one."""

from enum import IntEnum
from typing import Any

from mesh.kernels.common.elementary import exp, log, logistic, normal, tanh
from mesh.kernels.core.jit import F32, Const, F, Team, inline, share
from mesh.kernels.core.manifest import kernel


class Curve(IntEnum):
    """An activation function."""

    RELU = 0
    TANH = 1
    LOGISTIC = 2
    EXP = 3
    LEAKY = 4
    SINK = 5
    GELU = 6
    LOG = 7

    @property
    def slope_is_of_output(self) -> bool:
        """Whether `derivative` takes the output as `at`, and not the input."""
        return self <= Curve.EXP


_MANIFEST: dict[str, Any] = {"grid": "blocks(size, 1024)", "constants": {"curve": list(Curve)}}


@inline
def _value(curve: int, x: Any, slope: Any) -> Any:
    if curve == Curve.RELU:
        return F(0) if x <= 0 else x
    if curve == Curve.TANH:
        return tanh(x)
    if curve == Curve.LOGISTIC:
        return logistic(x)
    if curve == Curve.EXP:
        return exp(x)
    if curve == Curve.LEAKY:
        return x if x > 0 else x * slope
    if curve == Curve.SINK:
        outside = F(0.01) * (x + F(4)) if x < 0 else F(1) + F(0.01) * (x - F(4))
        return x * F(0.125) + F(0.5) if abs(x) <= F(4) else outside
    return x * normal(x)[0] if curve == Curve.GELU else log(x)


@inline
def _derivative(curve: int, at: Any, g: Any, slope: Any) -> Any:
    if curve == Curve.RELU:
        return F(0) if at <= 0 else g
    if curve == Curve.TANH:
        return g * (F(1) - at * at)
    if curve == Curve.LOGISTIC:
        return g * (at * (F(1) - at))
    if curve == Curve.EXP:
        return g * at
    if curve == Curve.LEAKY:
        return g if at > 0 else g * slope
    if curve == Curve.SINK:
        return g * (F(0.125) if abs(at) <= F(4) else F(0.01))
    distribution, density = normal(at)
    return g * (distribution + at * density) if curve == Curve.GELU else g / at


@kernel(reads={"x": "size"}, writes={"y": "size"}, **_MANIFEST)
def activate(team: Team, curve: Const, x: F32, y: F32, size: int, slope: float) -> None:
    for i in share(team, size):
        y[i] = _value(curve, x[i], slope)


@kernel(reads={"at": "size", "g": "size"}, writes={"out": "size"}, **_MANIFEST)
def derivative(team: Team, curve: Const, at: F32, g: F32, out: F32, size: int, slope: float) -> None:
    """out = g times the curve's slope, forward or backward."""
    for i in share(team, size):
        out[i] = _derivative(curve, at[i], g[i], slope)
