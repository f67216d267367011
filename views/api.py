"""The public names for differentiation, tensor operations and sampling. docs/api.md explains them."""

from mesh.errors import MeshError
from mesh.kernels import DeviceError, LaunchError
from mesh.views.engine.layout import JvpLayout, Layout
from mesh.views.functional.functions import Function, define
from mesh.views.functional.operations import Tensors
from mesh.views.inference.sampler import Sampler, Sampling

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
