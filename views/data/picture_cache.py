"""Keep what was decoded from a folder of pictures, for every peer of a host and for later starts."""

import fcntl
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import PIL

from mesh.errors import BadValue
from mesh.views.data.arrays import Array, reading


class PictureCache:
    def __init__(self, root: Path, names: Iterable[str]) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.folder = home / "lockstep-mesh" / "pictures" / _hash(root.resolve())
        with reading(root):
            states = [(name, (s := os.stat(f"{root}/{name}")).st_size, s.st_mtime_ns) for name in names]
        self._contents = _hash((PIL.__version__, states))

    def mapped(self, key: object, size: int, pieces: Iterable[bytes]) -> Array:
        """So many bytes, which `pieces` gives if nobody has yet. They replace those of earlier contents."""
        path, draft = self.folder / f"{self._contents}-{_hash(key)}.u8", self.folder / "draft"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / "lock").open("wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not path.exists() or path.stat().st_size != size:
                    for old in self.folder.glob("*.u8"):
                        if not old.name.startswith(self._contents):
                            old.unlink()
                    try:
                        with draft.open("wb") as file:
                            file.writelines(pieces)
                            file.flush()
                            os.fsync(file.fileno())
                        draft.replace(path)
                    finally:
                        draft.unlink(missing_ok=True)
                return np.memmap(path, np.uint8, "r")
        except OSError as error:
            raise BadValue(
                f"cannot keep {size:,} bytes of decoded pictures in {self.folder}: {error.strerror}; "
                "set XDG_CACHE_HOME to a folder with room"
            ) from error


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
