"""Run exact mode's launches from their CUDA source, compiled for the host by g++.

That finds faults in a twin's indices and order without a GPU. It says nothing of NVRTC, of the driver, of
races, or of PyTorch's own CUDA operators.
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

_FOLDER = tempfile.TemporaryDirectory(prefix="mesh-emulator-")
# A GPU faults on a vector that is not aligned.
_OPTIONS = "-O1", "-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-w"
_OPTIONS += "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-shared", "-fPIC"
_on_the_cpu, _is_on = eager.prepare, []


@functools.cache
def _compiled(variant):
    from mesh.kernels.cuda import nvrtc

    kernel, library = variant.kernel, Path(_FOLDER.name, f"{nvrtc.entry_name(variant)}.so")
    places = {name: place for place, name in enumerate(kernel.parameters)}
    arguments = ", ".join(f"*({kind}*)(words + {8 * places[name]})" for name, kind in kernel.layout.items())
    source = f"""{nvrtc.source(variant)}
static char* words;
extern "C" void emulate(char* given, unsigned grid, unsigned size) {{
  words = given;
  emulator::run(grid, size, [] {{ {nvrtc.entry_name(variant)}({arguments}); }});
}}"""
    headers = [f"-I{folder}" for folder in {path.parent for path in source_files("*.cuh")}]
    command = (
        "g++",
        *_OPTIONS,
        *headers,
        "-include",
        Path(__file__).with_suffix(".h"),
        "-xc++",
        "-",
        "-o",
        library,
    )
    subprocess.run(command, input=source, text=True, check=True)
    return ctypes.CDLL(library).emulate


def _prepare(launch, openmp):
    usual, sizes = _on_the_cpu(launch, openmp), (launch.grid, launch.variant.evaluate(launch.kernel.block))

    def relaunch(values, threads):
        if not _is_on:
            return usual(values, threads)
        return _compiled(launch.variant)(struct.pack(launch.kernel.word_format, *values), *sizes)

    return relaunch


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
