"""Arithmetic with the same bits on every device. Each CPU kernel lies beside its CUDA twin."""

from enum import IntEnum
from pathlib import Path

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
