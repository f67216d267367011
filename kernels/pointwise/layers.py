"""The formulas of activations and norms. Those that a job's layers have too give those layers' bits."""

import numpy as np

from mesh.kernels.common.elementary import exp, logistic, tanh
from mesh.kernels.core.jit import F, inline
from mesh.kernels.pointwise.language import Single, density, distribution, formula

_ROOT_TWO_BY_PI, _CUBIC = F(0.7978845608028654), F(0.044715)


@formula
def relu(x: Single) -> Single:
    return F(0.0) if x <= F(0.0) else x


@formula
def leak(g: Single, x: Single, slope: Single) -> Single:
    """The leaky relu if g is x, and else its derivative."""
    return g if x > F(0.0) else g * slope


@formula
def sigmoid(x: Single) -> Single:
    return logistic(x)


@formula
def sigmoid_backward(g: Single, y: Single) -> Single:
    return g * (y * (F(1.0) - y))


@formula
def tanh_backward(g: Single, y: Single) -> Single:
    return g * (F(1.0) - y * y)


@formula
def silu(x: Single) -> Single:
    return x * logistic(x)


@formula
def silu_backward(g: Single, x: Single) -> Single:
    gate = logistic(x)
    return g * (gate * (F(1.0) + x * (F(1.0) - gate)))


@formula
def gelu(x: Single) -> Single:
    return x * distribution(x)


@formula
def gelu_backward(g: Single, x: Single) -> Single:
    return g * (distribution(x) + x * density(x))


@inline
def _gelu_gate(x: Single) -> Single:
    return tanh(_ROOT_TWO_BY_PI * (x + _CUBIC * ((x * x) * x)))


@formula
def gelu_tanh(x: Single) -> Single:
    return (F(0.5) * x) * (F(1.0) + _gelu_gate(x))


@formula
def gelu_tanh_backward(g: Single, x: Single) -> Single:
    gate = _gelu_gate(x)
    slope = _ROOT_TWO_BY_PI * (F(1.0) + (F(3.0) * _CUBIC) * (x * x))
    return g * (F(0.5) * ((F(1.0) + gate) + (x * (F(1.0) - gate * gate)) * slope))


@formula
def softmax_backward(g: Single, p: Single, dot: Single, scale: Single) -> Single:
    return (p * (g - dot)) * scale


@formula
def log_softmax_backward(g: Single, y: Single, total: Single) -> Single:
    return g - exp(y) * total


@formula
def normalize(x: Single, mean: Single, inverse: Single, gain: Single, bias: Single) -> Single:
    return ((x - mean) * inverse) * gain + bias


@formula
def normalize_backward(
    g: Single, x: Single, mean: Single, drift: Single, stretch: Single, factor: Single
) -> Single:
    return ((g - drift) - (x - mean) * stretch) * factor


@formula
def inverse_deviation(spread: Single, part: Single, eps: Single) -> Single:
    return F(1.0) / np.sqrt(spread * part + eps)


@formula
def running_mean(old: Single, keep: Single, total: Single, count: Single, take: Single) -> Single:
    return old * keep + (total / count) * take
