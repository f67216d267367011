"""Both caches of compiled kernels follow the sources, in whichever sub-package those lie."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.jobs import ROOT

# One small kernel, whose helpers lie in another sub-package.
PRELUDE = "from mesh.kernels.basic.reductions import Reduce, _reduce as kernel\n"
NUMBA = """
import ctypes
import numpy as np
from mesh.kernels.cpu.compiler import entry_of

x, out = np.array([1, 3, 2], np.float32), np.zeros(1, np.float32)
table = np.array([0, x.ctypes.data, 0, out.ctypes.data, 3, 3, np.float32(1).view(np.uint32)], np.int64)
entry, word = entry_of(kernel, (int(Reduce.MAX),)), ctypes.c_int64
ctypes.CFUNCTYPE(None, word, word, word, word)(entry.address)(table.ctypes.data, 0, 1, 0)
print(out[0], "cached" if entry.cache_hits else "compiled")
"""
NVRTC = """
import hashlib
from unittest import mock
from mesh.kernels.cuda import nvrtc

with mock.patch.object(nvrtc, "_compile", wraps=nvrtc._compile) as spy:
    (image,) = nvrtc.images([next(kernel.variants())], "sm_90")
print(hashlib.sha256(image.cubin).hexdigest(), "compiled" if spy.called else "cached")
"""


@pytest.fixture
def kernels(tmp_path):
    """A copy of the package, in a `mesh` of its own."""
    copy = shutil.copytree(
        ROOT / "kernels", tmp_path / "mesh/kernels", ignore=shutil.ignore_patterns("__py*")
    )
    (copy.parent / "__init__.py").touch()
    return copy


def probe(kernels, code):
    top = kernels.parents[1]
    env = os.environ | dict.fromkeys(("PYTHONPATH", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME"), str(top))
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + code], cwd=top, env=env, capture_output=True, text=True
    )
    return done.stderr if done.returncode else done.stdout.strip()


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_an_edited_helper_refreshes_numbas_cache(kernels):
    assert [probe(kernels, NUMBA), probe(kernels, NUMBA)] == ["3.0 compiled", "3.0 cached"]
    edit(kernels / "common/rows.py", "return from_bits(ordered(best))", "return -from_bits(ordered(best))")
    assert probe(kernels, NUMBA) == "-3.0 compiled"


@pytest.mark.needs("cuda")
def test_an_edited_header_refreshes_nvrtcs_cache(kernels):
    image, how = probe(kernels, NVRTC).split()
    assert how == "compiled" and probe(kernels, NVRTC) == f"{image} cached"
    edit(kernels / "common/rows.cuh", "SLOTS = 4 * THREADS", "SLOTS = 8 * THREADS")
    other, how = probe(kernels, NVRTC).split()
    assert how == "compiled" and other != image


@pytest.mark.needs("cuda")
def test_two_headers_with_one_name_are_refused(kernels):
    shutil.copy(kernels / "common/rows.cuh", kernels / "nn")
    assert "DeviceError: two CUDA headers are named rows.cuh" in probe(kernels, NVRTC)
