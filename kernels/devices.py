"""Choose a backend by name."""

import logging

from mesh.kernels import DeviceError
from mesh.kernels.core.backend import Backend
from mesh.kernels.cpu.backend import CpuBackend

_log = logging.getLogger("mesh")


def open_backend(device: str, threads: int = 1) -> Backend:
    """`device` is cpu, cuda or auto. Only auto falls back, and it says so."""
    if device not in ("cpu", "cuda", "auto"):
        raise DeviceError(f"the device cannot be {device!r}; expected cpu, cuda or auto")
    if device == "cpu":
        return CpuBackend(threads)
    try:
        backend = _open_cuda()
    except DeviceError as error:
        if device == "cuda":
            raise DeviceError(f"--device cuda: no usable GPU: {error}") from error
        _log.warning("--device auto chose cpu: %s", error)
        return CpuBackend(threads)
    if device == "auto":
        _log.warning("--device auto chose cuda: %s", backend.description)
    return backend


def _open_cuda() -> Backend:
    try:
        from mesh.kernels.cuda.backend import CudaBackend
    except ImportError as error:
        raise DeviceError(f"the [cuda] extra of lockstep-mesh is not installed ({error})") from error
    return CudaBackend()
