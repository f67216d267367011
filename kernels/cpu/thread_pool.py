"""Run a sequence of CPU kernels on one or more threads, without returning to Python between them.

A script is int64 words: the number of launches, and for each its function's address, the number of its
arguments, and those. A barrier follows every launch.
"""

import threading
import weakref
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from mesh.kernels.common.system import (
    increment,
    load_acquire,
    sched_yield,
    sem_init,
    sem_post,
    sem_trywait,
    sem_wait,
    store_release,
)
from mesh.kernels.core.backend import Array
from mesh.kernels.core.jit import I64, SCRATCH_BYTES, inline, intrinsic, pointer_to
from mesh.kernels.cpu.compiler import c_function

# The pool's shared words. Each thread has a semaphore after them, and each has its own cache lines.
_LINE = 16
_PARTS, _SCRATCH, _SCRIPT = range(3)
_ARRIVED, _GENERATION, _SEMAPHORES = _LINE, 2 * _LINE, 3 * _LINE
# As scripts, these start and stop the pool.
_BEGIN, _END = 1, 2
_SPINS = 2000


def new_scratch(threads: int) -> Array:
    """Each thread's SCRATCH_BYTES, from the start of a cache line."""
    raw = np.zeros(threads * SCRATCH_BYTES + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :]


class ThreadPool:
    """One thread at a time may call `run(address, script)`."""

    def __init__(self, threads: int) -> None:
        scratch = new_scratch(threads)
        words = np.zeros(_SEMAPHORES + threads * _LINE, np.int64)
        words[_PARTS], words[_SCRATCH] = threads, scratch.ctypes.data
        self.address = words.ctypes.data
        self._lead = c_function(_lead, types.void(types.int64, types.int64))
        self.run = self._lead.ctypes
        self.run(self.address, _BEGIN)
        serve = c_function(_serve, types.void(types.int64, types.int64)) if threads > 1 else None
        workers = [
            threading.Thread(target=serve.ctypes, args=(self.address, part), name="kernels", daemon=True)
            for part in range(1, threads)
            if serve
        ]
        for worker in workers:
            worker.start()
        weakref.finalize(self, _shut_down, self._lead, words, workers, (scratch, serve))


def _shut_down(lead: Any, words: Any, workers: list[threading.Thread], _kept_alive: object) -> None:
    lead.ctypes(words.ctypes.data, _END)
    for worker in workers:
        worker.join()


def _lead(address: int, script: int) -> None:
    pool = pointer_to(np.int64, address)
    pool[_SCRIPT] = script
    for part in range(1, pool[_PARTS]):
        if script == _BEGIN:
            sem_init((pool + _SEMAPHORES + part * _LINE, np.int32(0), np.int32(0)))
        else:
            sem_post((pool + _SEMAPHORES + part * _LINE,))
    if script > _END:
        _perform(pool, 0)


def _serve(address: int, part: int) -> None:
    pool = pointer_to(np.int64, address)
    semaphore = pool + _SEMAPHORES + part * _LINE
    while True:
        # The next script often comes at once. If it does not, sleep.
        tries = 0
        while sem_trywait((semaphore,)) if tries < _SPINS else sem_wait((semaphore,)):
            tries += 1
            sched_yield(())
        if pool[_SCRIPT] == _END:
            return
        _perform(pool, part)


@inline
def _perform(pool: I64, part: int) -> None:
    script, parts = pointer_to(np.int64, pool[_SCRIPT]), pool[_PARTS]
    scratch, launch = pointer_to(np.float32, pool[_SCRATCH] + part * SCRATCH_BYTES), script + 1
    for _ in range(script[0]):
        following = launch + 2 + launch[1]
        call_kernel(launch[0], launch + 2, part, parts, scratch)
        if parts > 1:
            _barrier(pool, parts)
        launch = following


@inline
def _barrier(pool: I64, parts: int) -> None:
    generation, spins = load_acquire(pool + _GENERATION), 0
    if increment(pool + _ARRIVED) == (generation + 1) * parts - 1:
        store_release(pool + _GENERATION, generation + 1)
    while load_acquire(pool + _GENERATION) == generation:
        spins += 1
        if spins > _SPINS:
            sched_yield(())


@intrinsic
def call_kernel(_typing: Any, address: Any, table: Any, part: Any, parts: Any, scratch: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in arguments[1:]])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return types.void(types.int64, table, types.int64, types.int64, scratch), emit
