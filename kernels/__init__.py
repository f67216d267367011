"""Arithmetic with the same bits on every device. Each CPU kernel lies beside its CUDA twin."""

import sys
from enum import IntEnum
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

# This is `mesh.kernels`. With a checkout on the path, it would also hide the `kernels` of Transformers.
if __name__ == "kernels":
    _elsewhere = [
        entry for entry in sys.path if Path(entry, __name__).resolve() != Path(__file__).parent.resolve()
    ]
    if (_spec := PathFinder.find_spec(__name__, _elsewhere)) and _spec.loader:
        sys.modules[__name__] = module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules[__name__])

#: Raised by any edit that changes a result's bits. Peers compare it, and runs record it.
NUMERICS_VERSION = 1


def source_files(pattern: str) -> list[Path]:
    """Of this package and all inside it."""
    return sorted(Path(__file__).parent.rglob(pattern))


class DeviceError(Exception):
    """A device is missing, is out of memory, or refused a launch."""


class OutOfMemory(DeviceError):
    """A buffer does not fit."""


class Refusal(IntEnum):
    """Why a launch was refused on the host. The numbers never change."""

    ARGUMENT = 1
    EXTENT = 2
    LAYOUT = 3
    OVERLAP = 4
    GRID = 5
    DEVICE = 6


class LaunchError(DeviceError):
    def __init__(self, code: Refusal, cause: str) -> None:
        self.code = code
        super().__init__(f"launch refused, code {code.value} ({code.name}): {cause}")
