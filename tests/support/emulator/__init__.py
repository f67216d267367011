"""Run launches from their CUDA source, compiled for the host by g++.

That finds faults in a twin's indices and order without a GPU. It says nothing of NVRTC, of the driver, of
races, of PyTorch's own CUDA operators, or of whether tensor_cores.cuh here matches the hardware.
"""

import ctypes
import functools
import shutil
import struct
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from mesh.kernels import source_files
from mesh.kernels.cpu import eager
from mesh.kernels.cpu.backend import CpuBackend

_FOLDER = tempfile.TemporaryDirectory(prefix="mesh-emulator-")
# A GPU faults on a vector that is not aligned.
_OPTIONS = "-O1", "-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-w"
_OPTIONS += "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-shared", "-fPIC"
_MULTIPROCESSORS = 2
_on_the_cpu, _is_on = eager.prepare, []


@functools.cache
def _compiled(variant, generation):
    from mesh.kernels.cuda import nvrtc

    kernel, library = variant.kernel, Path(_FOLDER.name, f"{nvrtc.entry_name(variant)}-{generation}.so")
    arch = f"sm_{generation}"
    places = {name: place for place, name in enumerate(kernel.parameters)}
    arguments = ", ".join(f"*({kind}*)(words + {8 * places[name]})" for name, kind in kernel.layout.items())
    source = f"""{nvrtc.source(variant, arch)}
static char* words;
extern "C" void emulate(char* given, unsigned grid, unsigned size) {{
  words = given;
  emulator::run(grid, size, [] {{ {nvrtc.entry_name(variant)}({arguments}); }});
}}"""
    folders = Path(__file__).parent, *{path.parent for path in source_files("*.cuh")}
    macros = f"-DGENERATION={generation}", f"-DSHARED_BYTES={variant.evaluate(kernel.hopper_shared)}"
    headers = *(f"-I{folder}" for folder in folders), "-include", "cuda.h"
    command = "g++", *_OPTIONS, *macros, *headers, "-xc++", "-", "-o", library
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(library).emulate, nvrtc.block_threads(variant, arch)


def _emulate(launch, values, generation=90):
    kernel = launch.kernel
    grid = min(launch.grid, _MULTIPROCESSORS) if kernel.persistent else launch.grid
    run, threads = _compiled(launch.variant, generation * kernel.tensor_cores)
    run(struct.pack(kernel.word_format, *values), grid, threads)


class EmulatedBackend(CpuBackend):
    def __init__(self, generation=90):
        pytest.importorskip("cuda")
        if not shutil.which("g++"):
            pytest.skip("needs g++")
        super().__init__()
        self._generation = generation

    def bind(self, launches):
        return lambda: [_emulate(launch, launch.values().values(), self._generation) for launch in launches]


def _prepare(launch, openmp):
    usual = _on_the_cpu(launch, openmp)
    return lambda values, threads: _emulate(launch, values) if _is_on else usual(values, threads)


@contextmanager
def emulated():
    from mesh.views.pytorch.exact import launch

    if not shutil.which("g++"):
        pytest.skip("needs g++")
    if eager.prepare is not _prepare:
        eager.prepare = _prepare
        launch._prepare.cache_clear()
    _is_on.append(True)
    try:
        yield
    finally:
        _is_on.pop()
