"""Find NCCL's library, and declare the few of its functions that carry memory and compute nothing."""

import ctypes
import importlib.util
import os
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from pathlib import Path

from mesh.kernels import DeviceError

INVALID_USAGE, IN_PROGRESS = 5, 7
FLOAT32 = 7

_NAME = "libnccl.so.2"
_OLDEST = 21800
_UNSET = -(2**31)
# Over a network, NCCL's sends use only a quarter of their buffers. This is its own chunk over NVLink.
_CHUNK_BYTES = 512 << 10


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    """As NCCL 2.18 lays it out. Later releases go by its size, and fill in the rest."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        *((name, c_int) for name in ("blocking", "cgaClusterSize", "minCTAs", "maxCTAs")),
        ("netName", c_char_p),
        ("splitShare", c_int),
        # A later field, where that release has padding.
        ("trafficClass", c_int),
    )


def non_blocking() -> Config:
    """Only such a communicator may be aborted at any moment."""
    return Config(ctypes.sizeof(Config), 0xCAFEBEEF, _OLDEST, 0, _UNSET, _UNSET, _UNSET, None, _UNSET, _UNSET)


@cache
def library() -> ctypes.CDLL:
    os.environ.setdefault("NCCL_P2P_NET_CHUNKSIZE", str(_CHUNK_BYTES))
    nccl, version = _load(), c_int()
    nccl.ncclGetVersion(byref(version))
    if version.value < _OLDEST:
        raise DeviceError(f"--link nccl needs NCCL 2.18 or later, and found version code {version.value}")
    transfer = c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p
    nccl.ncclSend.argtypes = nccl.ncclRecv.argtypes = transfer
    nccl.ncclCommInitRankConfig.argtypes = POINTER(c_void_p), c_int, UniqueId, c_int, POINTER(Config)
    nccl.ncclGetErrorString.restype = nccl.ncclGetLastError.restype = c_char_p
    return nccl


def unique_id() -> bytes:
    """NCCL starts a thread here, at which the peers that are given it meet."""
    if status := library().ncclGetUniqueId(byref(made := UniqueId())):
        raise DeviceError(explain(status))
    return bytes(made)


def explain(status: int) -> str:
    nccl = library()
    kind, detail = nccl.ncclGetErrorString(status), nccl.ncclGetLastError(None) or b""
    text = " ".join(
        (b": ".join(filter(None, (kind.partition(b" (")[0], detail)))).decode(errors="replace").split()
    )
    if status == INVALID_USAGE and b"Duplicate GPU" in detail:
        text += ". Peers that share a card each need their own value of NCCL_HOSTID"
    return f"NCCL: {text}"


def _load() -> ctypes.CDLL:
    for path, mode in _candidates():
        try:
            return ctypes.CDLL(path, mode)
        except OSError:
            continue
    raise DeviceError(
        f"--link nccl needs NCCL, and {_NAME} was not found; install the [nccl] extra of lockstep-mesh"
    )


def _candidates() -> Iterator[tuple[str, int]]:
    """The one that PyTorch has loaded, then that of NVIDIA's wheel, and then the system's."""
    yield _NAME, os.RTLD_NOLOAD
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        yield str(Path(folder, "nccl", "lib", _NAME)), os.RTLD_LOCAL
    yield _NAME, os.RTLD_LOCAL
