"""Load the functions that a job names as FILE.py:NAME, and turn their failures into our errors."""

import hashlib
import importlib.util
import itertools
import logging
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from mesh.errors import BadValue, MeshError
from mesh.schema import suggest
from mesh.views.pytorch.exact.mode import exact
from mesh.views.spec.fingerprint import changed_sources

# Each load has a module name of its own, or it would seem to have been imported before.
_serials = itertools.count()


class Code:
    """A file may import its neighbours, as if it were run as a script."""

    def __init__(self, folder: Path, precision: str = "") -> None:
        """With a `precision`, all of it runs in exact mode, from its imports on."""
        self._mode: AbstractContextManager[None] = exact(precision=precision) if precision else nullcontext()
        self._folder, self._imported_before = folder, set(sys.modules)
        self._modules: dict[Path, ModuleType] = {}

    @classmethod
    def of_script(cls, path: Path) -> "Code":
        """For one that is running, and has imported its neighbours already."""
        code = cls(path.parent)
        code._imported_before, code._modules = set(), {path.resolve(): sys.modules["__main__"]}
        return code

    def function(self, reference: str) -> Callable[..., Any]:
        file, _, name = reference.rpartition(":")
        module = self._module((self._folder / Path(file).expanduser()).resolve())
        found: object = getattr(module, name, None)
        if not callable(found):
            known = [key for key, value in vars(module).items() if callable(value)]
            raise BadValue(f"{file} has no function {name!r}; {suggest(name, known)}")
        return found

    def digests(self) -> dict[str, str]:
        """The digest of each named file, and of each neighbour that has been imported since."""
        files = [
            getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in self._newly_imported()
        ]
        paths = {Path(file).resolve() for file in files if isinstance(file, str) and file.endswith(".py")}
        return {
            str(path.relative_to(named.parent)): _digest(path)
            for named in self._modules
            for path in sorted(paths)
            if self._is_users(path) and path.is_relative_to(named.parent) and path.is_file()
        }

    def warn_of_edits(self, stored: Mapping[str, str]) -> None:
        """Name each file that is not as it was in the run with that fingerprint."""
        for source in changed_sources(self.digests(), stored):
            _warn_once(self._folder, source)

    @contextmanager
    def running(self, what: str) -> Iterator[None]:
        try:
            with self._mode:
                yield
        except MeshError:
            raise
        except (Exception, SystemExit) as error:
            frames = [
                f for f in traceback.extract_tb(error.__traceback__) if self._is_users(Path(f.filename))
            ]
            where = f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
            cause = " ".join(str(error).split())[:1000]
            raise BadValue(f"{what} failed{where}: {type(error).__name__}: {cause}") from error

    def _newly_imported(self) -> list[str]:
        return [name for name in sys.modules.keys() - self._imported_before if name.split(".")[0] != "mesh"]

    def _is_users(self, path: Path) -> bool:
        libraries = Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[2]
        return path in self._modules or (
            any(path.is_relative_to(named.parent) for named in self._modules)
            and not any(map(path.is_relative_to, libraries))
            and "site-packages" not in path.parts
        )

    def _module(self, path: Path) -> ModuleType:
        if path not in self._modules:
            name = f"_job_{path.stem}_{next(_serials)}"
            spec = importlib.util.spec_from_file_location(name, path)
            if not (spec and spec.loader and path.is_file()):
                raise BadValue(f"cannot read {path}: there is no such file")
            self._modules[path] = sys.modules[name] = importlib.util.module_from_spec(spec)
            sys.path.insert(0, str(path.parent))
            with self.running(f"importing {path.name}"):
                spec.loader.exec_module(self._modules[path])
        return self._modules[path]


@cache
def _warn_once(folder: Path, source: str) -> None:
    """Once for each job's `folder`: a command that reads an unfinished run loads its files twice."""
    logging.getLogger("mesh").warning("%s has changed since the model was trained", source)


def _digest(path: Path) -> str:
    return hashlib.sha256(b"\n".join(path.read_bytes().splitlines())).hexdigest()[:24]
