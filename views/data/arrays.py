"""Read arrays from .npz, .npy and IDX files."""

import gzip
import math
import resource
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from mesh.errors import BadValue, MeshError

Array = NDArray[Any]

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
READ_BYTES = 1 << 24
PICTURE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".pgm",
    ".ppm",
)
#: The share of its column's range by which rounding may move a value.
_MOST_ROUNDING = 1 / 256


def is_numpy(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def is_idx(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(("ubyte", ".idx", "-idx1", "-idx2", "-idx3"))


def is_pictures(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in PICTURE_SUFFIXES


def loses_differences(values: Array) -> Array:
    """For each column of float64, whether float32 would blur it, as it does seconds since 1970."""
    rounding, spread = np.abs(values - values.astype(np.float32)).max(axis=0), np.ptp(values, axis=0)
    lost: Array = (rounding > _MOST_ROUNDING * spread) & (spread > 1e-12 * np.abs(values).max(axis=0))
    return lost


def read_numpy(path: Path, name: str, suffixes: Sequence[str] = ()) -> Array:
    """The array `name` of an .npz file, or else `name_suffix`, in any letter case. An .npy holds only x."""
    with reading(path):
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            if name != "x":
                raise BadValue(f"{path} holds one array; training needs an .npz with x and y")
            return loaded
        with loaded:
            wanted = [name, *(f"{name}_{suffix}" for suffix in suffixes)]
            found = {key.lower(): key for key in sorted(loaded)}
            if (key := next((found[key] for key in wanted if key in found), None)) is None:
                raise BadValue(f"{path} has no array {' or '.join(map(repr, wanted))}, only {sorted(loaded)}")
            return np.asarray(loaded[key])


def read_named_arrays(path: Path) -> dict[str, Array]:
    """All of an .npz file, in its order and in the types that PyTorch's modules take."""
    if path.suffix.lower() != ".npz":
        raise BadValue(
            f"this model takes several inputs, so {path} must be an .npz file, or FILE.py:NAME of a data set"
        )
    with reading(path), np.load(path, allow_pickle=False) as loaded:
        arrays = dict(loaded)
    types = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float32}
    if odd := next((name for name, array in arrays.items() if array.dtype.kind not in types), None):
        raise BadValue(f"{odd} in {path} must hold real numbers, not {arrays[odd].dtype}")
    return {name: array.astype(types[array.dtype.kind]) for name, array in arrays.items()}


def read_idx(path: Path) -> Array:
    """Images come back as N, H, W, 1."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with reading(path), opener(path, "rb") as file:
        zero, code, rank = struct.unpack(">HBB", file.read(4))
        if zero or code not in _IDX_TYPES or not rank:
            raise BadValue(f"{path} does not start as an IDX file")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        size = math.prod(shape) * np.dtype(_IDX_TYPES[code]).itemsize
        if size > usable_memory():
            raise BadValue(f"{path}: the {size:,} bytes that its header promises do not fit in memory")
        # In pieces, so that a header that lies allocates nothing.
        data = bytearray()
        while len(data) <= size and (piece := file.read(READ_BYTES)):
            data += piece
        if len(data) != size:
            raise BadValue(f"{path} does not hold the {size:,} bytes that its header promises")
        return np.frombuffer(data, _IDX_TYPES[code]).reshape((*shape, 1) if rank == 3 else shape)


def idx_labels_beside(images: Path) -> Path:
    name = images.name.replace("images", "labels").replace("idx3", "idx1")
    if name == images.name:
        raise BadValue(f"name the labels of {images} with data.train_labels or data.test_labels")
    return images.with_name(name)


def usable_memory() -> int:
    """The least of the host's memory, a container's and `ulimit -v`. Other processes do not change it."""
    limits = [psutil.virtual_memory().total, resource.getrlimit(resource.RLIMIT_AS)[0]]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(min(limit for limit in limits if limit != resource.RLIM_INFINITY))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        # Sizes in a header may overflow, which NumPy would only warn of.
        with np.errstate(over="raise"):
            yield
    except MeshError:
        raise
    # NumPy parses a header as Python, and each way of packing has errors of its own, so no list is whole.
    except Exception as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())[:400] or type(error).__name__
        raise BadValue(f"cannot read {path}: {cause}") from error
