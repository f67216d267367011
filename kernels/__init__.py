"""Arithmetic with the same bits on every device. Each CPU kernel lies beside its CUDA twin."""

#: Raised by any edit that changes a result's bits. Peers compare it, and runs record it.
NUMERICS_VERSION = 1


class DeviceError(Exception):
    """A device is missing, is out of memory, or refused a launch."""
