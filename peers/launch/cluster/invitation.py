"""The private folder in which the coordinator leaves new keys and its addresses for the workers."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mesh.errors import StorageError
from mesh.peers.files import write_atomically
from mesh.peers.launch.cluster.task import Task
from mesh.peers.net import keys
from mesh.peers.net.interfaces import aliases, may_stand_for

_PREFIX, _ADDRESSES, _ALIASES = ".rendezvous-", "addresses.json", "aliases.json"
# What NFS makes of root.
_NOBODY = 65534


def create(shared: Path, task: Task) -> Path:
    """A new folder with keys. Workers ignore it until it is published."""
    try:
        shared.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=_prefix(task), dir=shared.absolute()))
    except OSError as error:
        raise StorageError(f"cannot use the folder {shared}: {error.strerror}") from error
    if not _is_private(folder):
        folder.rmdir()
        raise StorageError(f"the file system of {shared} cannot keep the run's keys from other users")
    keys.generate(folder)
    write_atomically(folder / _ALIASES, json.dumps(sorted(aliases(task.first_host))).encode())
    return folder


def publish(folder: Path, endpoints: Sequence[str]) -> None:
    write_atomically(folder / _ADDRESSES, json.dumps(list(endpoints)).encode())


def find(shared: Path, task: Task) -> dict[Path, list[str]]:
    """The folders that may be for this task, and their addresses. A killed coordinator leaves its own."""
    found = {}
    for folder in shared.absolute().glob(f"{_prefix(task)}*"):
        with suppress(OSError, ValueError):
            if _is_private(folder) and _is_from_first_host(folder, task):
                found[folder] = json.loads((folder / _ADDRESSES).read_bytes())
    return found


def remove_others(folder: Path) -> None:
    """For whoever holds the lock of the shared folder."""
    for other in folder.parent.glob(f"{_PREFIX}*"):
        if other != folder:
            shutil.rmtree(other, ignore_errors=True)


def _prefix(task: Task) -> str:
    launch = os.fsencode(f"{task.cluster} {task.size} {task.launch}")
    return f"{_PREFIX}{hashlib.sha256(launch).hexdigest()[:12]}-"


def _is_from_first_host(folder: Path, task: Task) -> bool:
    """Two jobs of torchrun may differ in nothing but their first host. Slurm's have numbers."""
    theirs = json.loads((folder / _ALIASES).read_bytes())
    return task.cluster != "torchrun" or may_stand_for(task.first_host, theirs)


def _is_private(folder: Path) -> bool:
    """Only root could read another user's private folder, and so be lured by it."""
    facts = folder.lstat()
    return not facts.st_mode & 0o077 and (os.geteuid() != 0 or facts.st_uid in (0, _NOBODY))
