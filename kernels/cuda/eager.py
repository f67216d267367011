"""Launch one kernel at a time, on a caller's stream and in memory that the caller owns."""

import ctypes
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from cuda.bindings import driver

from mesh.kernels.core.backend import Relaunch
from mesh.kernels.core.manifest import Launch, Variant
from mesh.kernels.cuda import nvrtc
from mesh.kernels.cuda.backend import Loaded, call, identify, load

_AS_IT_IS = nullcontext()


def prepare(launch: Launch, ordinal: int) -> Relaunch:
    """For that device's primary context, which is the one that CUDA's runtime uses."""
    launch.require_device("cuda")
    context, loaded = context_of(ordinal), _loaded(launch.variant, ordinal)
    grid, block, shared_bytes = loaded.sizes(launch)
    function, handle, sizes = loaded.function, int(context), (grid, 1, 1, block, 1, 1, shared_bytes)
    words, lock = struct.Struct(launch.kernel.word_format), threading.Lock()
    cells = ctypes.create_string_buffer(words.size)
    places = [8 * place for place, name in enumerate(launch.arguments) if name in launch.kernel.layout]
    pointers = (ctypes.c_void_p * len(places))(*(ctypes.addressof(cells) + place for place in places))

    def relaunch(values: Sequence[int | float], stream: int) -> None:
        with lock, _AS_IT_IS if int(call(driver.cuCtxGetCurrent)) == handle else current(context):
            words.pack_into(cells, 0, *values)
            call(driver.cuLaunchKernel, function, *sizes, stream, ctypes.addressof(pointers), 0)

    return relaunch


@cache
def context_of(ordinal: int) -> Any:
    call(driver.cuInit, 0)
    return call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, ordinal))


@cache
def _loaded(variant: Variant, ordinal: int) -> Loaded:
    arch, _ = identify(device := call(driver.cuDeviceGet, ordinal))
    with current(context_of(ordinal)):
        return load(variant, nvrtc.images([variant], arch)[0], device, arch)


@contextmanager
def current(context: object) -> Iterator[None]:
    call(driver.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        call(driver.cuCtxPopCurrent)
