"""The public names for differentiation, tensor operations and sampling. docs/api.md explains them."""

from mesh.errors import MeshError
from mesh.kernels import DeviceError, LaunchError
from mesh.views.functions import Function, define
from mesh.views.layout import JvpLayout, Layout
from mesh.views.operations import Tensors
from mesh.views.sampler import Sampler, Sampling

__all__ = [
    "DeviceError",
    "Function",
    "JvpLayout",
    "LaunchError",
    "Layout",
    "MeshError",
    "Sampler",
    "Sampling",
    "Tensors",
    "define",
]
