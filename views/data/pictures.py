"""A folder of pictures as a source of examples. A sub-folder's name is its pictures' class."""

import math
import os
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import median_low

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mesh.errors import BadValue
from mesh.views.data.arrays import PICTURE_SUFFIXES, Array, reading
from mesh.views.data.picture_cache import PictureCache
from mesh.views.data.report import counted, listing, quoted, say, warn
from mesh.views.data.source import Words
from mesh.views.spec.features import Features
from mesh.views.spec.job import DataSpec

# Some of Pillow's other formats run outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".jxl", ".dng", ".cr2", ".nef", ".arw", ".dcm")
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation"}
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
_LARGEST_KEPT_SIDE, _LARGEST_CHOSEN_SIDE = 256, 224
_LEAST_CACHED_BYTES, _LEAST_CACHED_OUTLINES = 1 << 22, 5000


class PictureSource:
    def __init__(self, path: Path) -> None:
        """`path` may also be one picture."""
        self.path, self._root = path, path if path.is_dir() else path.parent
        with reading(path):
            found = sorted(_files(path, set()), key=_order) if path.is_dir() else [path.name]
        if unread := [name for name in found if name.lower().endswith(_UNREAD_SUFFIXES)]:
            raise BadValue(f"cannot read {path / unread[0]}: save such pictures as JPEG or PNG")
        self._names = [name for name in found if name.lower().endswith(PICTURE_SUFFIXES)]
        self.count, self._has_warned = len(self._names), False
        if not self.count:
            raise BadValue(f"{path} holds no pictures: no file's name ends in {', '.join(PICTURE_SUFFIXES)}")
        if others := [quoted(name) for name in found if not name.lower().endswith(PICTURE_SUFFIXES)]:
            warn(f"{path}: left out, as not pictures: {listing(others)}")

    def describe(self, features: Features, spec: DataSpec) -> Features:
        if len(tops := {name.partition("/")[0].lower() for name in self._names}) > 1 and tops <= _SPLITS:
            raise BadValue(
                f"{self.path} has {listing(sorted(tops))}, which are not classes; name one of them"
            )
        if not spec.standardize and spec.scale == 1:
            warn("pixels go from 0 to 255, and so train badly; consider data.standardize = true")
        return features

    def words(self, features: Features) -> tuple[Array, Words]:
        if loose := next((name for name in self._names if "/" not in name), None):
            raise BadValue(f"{self._root / loose} is in no class's folder; give each class a sub-folder")
        folders = [_order(name)[0] for name in self._names]
        places = {folder: place for place, folder in enumerate(dict.fromkeys(folders))}
        return np.arange(self.count), Words(list(places), np.array([places[folder] for folder in folders]))

    def targets(self, features: Features) -> tuple[Array, Array]:
        raise BadValue(f"the folders in {self.path} are classes, so the loss must be cross_entropy")

    def learn(self, features: Features, spec: DataSpec, rows: Array) -> Features:
        outlines = self._outlines(rows)
        sizes, is_grey = Counter(map(tuple, outlines[:, :2].tolist())), outlines[:, 2].all()
        ((size, count),) = sizes.most_common(1)
        if 2 * count <= len(rows) or max(size) > _LARGEST_KEPT_SIDE:
            size = (min(median_low(map(min, sizes.elements())), _LARGEST_CHOSEN_SIDE),) * 2
        height, width = size = spec.size or size
        fitted = f"; {len(rows) - sizes[size]:,} are resized and cropped" * (sizes[size] < len(rows))
        colour = "grey" if is_grey else "colour"
        pictures = counted(self.count, "picture")
        say(f"{self.path.name} has {pictures}, read as {height} x {width} in {colour}{fitted}")
        return replace(features, shape=(height, width, 1 if is_grey else 3))

    def inputs(self, features: Features, rows: Array) -> Array:
        if len(features.shape) != 3 or features.shape[2] not in (1, 3):
            raise BadValue(f"{self.path} holds pictures, but the model takes shape {features.shape}")
        shape = features.shape
        if (size := len(rows) * math.prod(shape)) < _LEAST_CACHED_BYTES:
            return np.stack([self._decode(row, shape) for row in rows])
        return self._cache.mapped((shape, rows.tolist()), size, self._decoded(rows, shape)).reshape(
            -1, *shape
        )

    def ids(self, features: Features) -> tuple[str, list[str]]:
        return "file", self._names

    @cached_property
    def _cache(self) -> PictureCache:
        return PictureCache(self._root, self._names)

    def _decoded(self, rows: Array, shape: tuple[int, ...]) -> Iterator[bytes]:
        say(f"decoding {counted(len(rows), 'picture')} into {self._cache.folder}")
        yield from (self._decode(row, shape).tobytes() for row in rows)

    def _outlines(self, rows: Array) -> Array:
        """Each picture's height and width when upright, and whether it is grey."""
        pieces = (np.array(self._outline(row), np.int32).tobytes() for row in rows)
        if len(rows) < _LEAST_CACHED_OUTLINES:
            return np.frombuffer(b"".join(pieces), np.int32).reshape(-1, 3)
        return self._cache.mapped(rows.tolist(), 12 * len(rows), pieces).view(np.int32).reshape(-1, 3)

    def _outline(self, row: int) -> tuple[int, int, bool]:
        with self._open(row) as picture:
            # Pillow would decode a PNG to look for a tag behind its pixels.
            has_tags = picture.format != "PNG" or "exif" in picture.info
            is_turned = has_tags and picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            height, width = picture.size if is_turned else picture.size[::-1]
            return height, width, picture.mode in _GREY_MODES

    @contextmanager
    def _open(self, row: int) -> Iterator[Image.Image]:
        with reading(path := self._root / self._names[row]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path, formats=_FORMATS) as picture:
                yield picture

    def _decode(self, row: int, shape: tuple[int, ...]) -> Array:
        """Upright, on white where it is transparent, and cropped about its centre to the shape."""
        with self._open(row) as stored:
            picture = ImageOps.exif_transpose(stored)
            if picture.mode == "F" or (picture.mode == "I" and stored.format == "TIFF"):
                raise BadValue(
                    f"{self._root / self._names[row]} has 32-bit pixels; save it with 8 or 16 bits"
                )
            if picture.mode.startswith("I"):
                if np.asarray(picture).max() < 1 << 12 and not self._has_warned:
                    self._has_warned = True
                    warn(
                        f"{self._root / self._names[row]} is nearly black in 8 bits; scale it to fill its 16"
                    )
                # Pillow would clip these to 255.
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            if picture.has_transparency_data:
                picture = Image.alpha_composite(
                    Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
                )
            picture = picture.convert("L" if shape[2] == 1 else "RGB")
            if picture.size != (size := (shape[1], shape[0])):
                picture = ImageOps.fit(picture, size, Image.Resampling.BILINEAR)
            return np.asarray(picture).reshape(shape)


def _files(folder: Path, above: set[Path], prefix: str = "") -> Iterator[str]:
    """Through symbolic links, but not round in a circle."""
    if (real := folder.resolve()) in above:
        return
    for entry in list(os.scandir(folder)):
        if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
            continue
        if entry.is_dir():
            yield from _files(Path(entry.path), above | {real}, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name


def _order(name: str) -> list[str]:
    """The same on every file system."""
    return unicodedata.normalize("NFC", name).split("/")
