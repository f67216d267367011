"""Choose a tier by name."""

import logging

from mesh.kernels import DeviceError
from mesh.kernels.core.backend import Tier
from mesh.kernels.cpu.backend import CpuTier

_log = logging.getLogger("mesh")


def open_tier(device: str, threads: int = 1) -> Tier:
    """`device` is cpu, cuda or auto. Only auto falls back, and it says so."""
    if device not in ("cpu", "cuda", "auto"):
        raise DeviceError(f"the device cannot be {device!r}; expected cpu, cuda or auto")
    if device == "cpu":
        return CpuTier(threads)
    try:
        tier = _open_cuda()
    except DeviceError as error:
        if device == "cuda":
            raise DeviceError(f"--device cuda: no usable GPU: {error}") from error
        _log.warning("--device auto chose cpu: %s", error)
        return CpuTier(threads)
    if device == "auto":
        _log.warning("--device auto chose cuda: %s", tier.description)
    return tier


def _open_cuda() -> Tier:
    try:
        from mesh.kernels.cuda.backend import CudaTier
    except ImportError as error:
        raise DeviceError(f"the [cuda] extra of lockstep-mesh is not installed ({error})") from error
    return CudaTier()
