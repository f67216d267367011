"""Set a whole process's memory management, for its start and then for its training."""

import atexit
import ctypes
import gc

_USUAL_THRESHOLDS = gc.get_threshold()
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_for_start() -> None:
    """Numba and PyTorch make so many objects that walking them would take a third of a short command."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def tune_for_training(is_large: bool = False) -> None:
    """Layers whose state `is_large` take steps so long that memory counts for more than page faults."""
    # A later collection that walked what the start has left would stall a round.
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_USUAL_THRESHOLDS)
    # glibc would hand each round's buffers back to the kernel, and fault their pages in again.
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, (4 if is_large else 32) << 20)
        set_option(_M_TRIM_THRESHOLD, 256 << 20)
