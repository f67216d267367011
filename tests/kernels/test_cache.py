"""The cache of compiled CPU kernels: damage and failed writes cost time, and nothing else."""

import fcntl
import resource
import struct
import tempfile
from types import SimpleNamespace

import numba
import pytest
from numba import types
from numba.core.codegen import JITCPUCodegen

from mesh.kernels.cpu import cache
from mesh.kernels.cpu.compiler import c_function

CONSTANT = 0x1122334455667788


def add_constant(number):
    return number + CONSTANT


def was_cached():
    compiled = c_function(add_constant, types.int64(types.int64))
    assert compiled.ctypes(1) == CONSTANT + 1
    return bool(compiled.cache_hits)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    cache._warn_once.cache_clear()
    return tmp_path


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage", [lambda raw: b"", lambda raw: raw[:100], lambda raw: raw[::-1]], ids=["empty", "cut", "garbage"]
)
def test_a_damaged_file_is_replaced(folder, suffix, damage):
    assert not was_cached()
    (path,) = folder.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [was_cached(), was_cached()] == [False, True]


def test_a_flipped_bit_in_the_machine_code_is_not_run(folder):
    assert not was_cached()
    (path,) = folder.rglob("*.nbc")
    right, wrong = struct.pack("<q", CONSTANT), struct.pack("<q", CONSTANT ^ 1)
    path.write_bytes(path.read_bytes().replace(right, wrong))
    assert [was_cached(), was_cached()] == [False, True]


def test_code_for_another_cpu_is_not_run(folder, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(JITCPUCodegen, "magic_tuple", lambda _: ("another", "kind", "of CPU"))
        assert not was_cached()
    (index,), (data,) = folder.rglob("*.nbi"), folder.rglob("*.nbc")
    foreign = data.read_bytes()
    index.unlink()
    assert not was_cached()
    data.write_bytes(foreign)
    assert [was_cached(), was_cached()] == [False, True]


def test_a_function_that_another_process_is_compiling_is_awaited(folder, monkeypatch):
    def finish(_seconds):
        index.write_bytes(whole)
        other.close()

    assert not was_cached()
    (index,), (lock,) = folder.rglob("*.nbi"), folder.rglob("*.lock")
    whole = index.read_bytes()
    index.unlink()
    monkeypatch.setattr(cache, "time", SimpleNamespace(monotonic=lambda: 0, sleep=finish))
    with lock.open() as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert was_cached()


def test_a_process_that_stops_while_it_compiles_is_not_awaited_for_ever(folder, monkeypatch):
    assert not was_cached()
    (index,), (lock,) = folder.rglob("*.nbi"), folder.rglob("*.lock")
    index.unlink()
    monkeypatch.setattr(cache, "_PATIENCE_S", 0.1)
    with lock.open() as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert [was_cached(), was_cached()] == [False, True]


def test_with_no_writable_folder_there_is_one_warning(monkeypatch, caplog):
    def refuse(**_):
        raise PermissionError

    # This is how Numba tries a folder. Permissions would not stop a test that runs as root.
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    assert [was_cached(), was_cached()] == [False, False]
    assert caplog.text.count("set NUMBA_CACHE_DIR") == 1


def test_a_write_that_fails_is_made_up_for_later(caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, limits[1]))
    try:
        assert not was_cached()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in caplog.text and [was_cached(), was_cached()] == [False, True]
