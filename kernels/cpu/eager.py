"""Launch one kernel at a time, in memory that the caller owns and on the caller's OpenMP threads.

Those spin for a while after each task, so threads of our own would have to fight them for the cores.
"""

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import types

from mesh.kernels.common.system import increment
from mesh.kernels.core.backend import Relaunch
from mesh.kernels.core.jit import SCRATCH_BYTES, pointer_to
from mesh.kernels.core.manifest import Launch
from mesh.kernels.cpu.compiler import c_function, entry_of
from mesh.kernels.cpu.thread_pool import call_kernel, new_scratch

# Below this many bytes, other threads cost more than they save.
_SHARED_BYTES = 1 << 16
# A task is these words, and then the kernel's arguments.
_KERNEL, _PARTS, _SCRATCH, _TAKEN, _ARGUMENTS = range(5)


class _Scratch(threading.local):
    parts = address = 0

    def address_for(self, parts: int) -> int:
        if parts > self.parts:
            self._memory = new_scratch(parts)
            self.parts, self.address = parts, self._memory.ctypes.data
        return self.address


_scratch = _Scratch()


def prepare(launch: Launch, openmp: ctypes.CDLL) -> Relaunch:
    """`openmp` is a library that has, or links to, GOMP_parallel."""
    launch.require_device("cpu")
    entry, work = entry_of(launch.kernel, launch.variant.constants).address, _worker()
    words = struct.Struct(f"{_ARGUMENTS}q{launch.kernel.word_format}")
    is_large = sum(access.size for access in launch.accesses) >= _SHARED_BYTES
    buffer = ctypes.c_char * words.size
    alone, together = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(work.address), openmp.GOMP_parallel

    def relaunch(values: Sequence[int | float], threads: int) -> None:
        parts, task = threads if is_large else 1, buffer()
        words.pack_into(task, 0, entry, parts, _scratch.address_for(parts), 0, *values)
        if parts == 1:
            alone(task)
        else:
            together(alone, task, parts, 0)

    return relaunch


@cache
def _worker() -> Any:
    return c_function(_work, types.void(types.CPointer(types.int64)))


def _work(task: Any) -> None:
    """OpenMP may give fewer threads than there are parts."""
    part = increment(task + _TAKEN)
    while part < task[_PARTS]:
        scratch = pointer_to(np.float32, task[_SCRATCH] + part * SCRATCH_BYTES)
        call_kernel(task[_KERNEL], task + _ARGUMENTS, part, task[_PARTS], scratch)
        part = increment(task + _TAKEN)
