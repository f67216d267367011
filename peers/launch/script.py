"""Start a user's script, and tell its `join` what to be: a peer, or the reader of a stored run."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NoReturn

from mesh.core import Settings
from mesh.errors import BadValue, MeshError
from mesh.peers.store.history import History
from mesh.peers.tether import ONE_BLAS_THREAD
from mesh.schema import parse, plain
from mesh.views.spec.fingerprint import DEVICE_KEY, SCRIPT_KIND, THREADS_KEY

ORDERS_VARIABLE = "MESH_ORDERS"
#: The exit status of a script that was refused, and would be again.
REFUSED_STATUS = 78
SCRIPT_FAILED = "the script failed on rank"
#: Starts the refusal of a script that names a folder for its results, if the launcher has none.
OWN_OUT = "the script keeps its results in "


def is_script(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".py"


@dataclass(frozen=True)
class Script:
    """How to run it again. The ledger has this in place of a job."""

    #: Empty if it was no file, as in a notebook.
    script: str
    arguments: tuple[str, ...] = ()
    #: Its name, if it was run with `python -m`.
    module: str = ""

    @property
    def command(self) -> list[str]:
        return [
            sys.executable,
            "-u",
            *(["-m", self.module] if self.module else [self.script]),
            *self.arguments,
        ]


@dataclass(frozen=True)
class PeerOrders:
    """The options of `mesh peer`."""

    settings: Settings
    endpoints: tuple[str, ...]
    state: str
    bind: str | None
    keys: str | None
    insecure: bool
    metrics: str | None
    logs_json: bool
    is_quiet: bool
    #: If `mesh run` started it: a folder that all its peers share, and its --out.
    scratch: str | None
    out: str | None
    #: A member of the group to join, which then gives the rank and the endpoints.
    join: str | None = None


@dataclass(frozen=True)
class ReaderOrders:
    #: Replay a run; write the model of its newest checkpoint; or save some weights as a pretrained model.
    task: Literal["verify", "unpack", "pretrained"]
    source: str
    target: str = ""
    #: The file that gets the result, or the refusal.
    report: str = ""
    #: The range to verify.
    first: int | None = None
    last: int | None = None


@dataclass(frozen=True)
class Orders:
    device: str = "auto"
    threads: int | None = None
    peer: PeerOrders | None = None
    reader: ReaderOrders | None = None


def become(script: Script, orders: Orders) -> NoReturn:
    """This process turns into the script, which so runs exactly as it does alone."""
    require_file(Path(script.script))
    os.execve(sys.executable, script.command, _environment(orders))


def require_file(path: Path) -> None:
    if not path.is_file():
        raise BadValue(f"cannot read the script {path}: there is no such file")


def has_script(history: History) -> bool:
    return history.run_identity.facts.get("job") == SCRIPT_KIND


def read_with_script(
    history: History, reader: ReaderOrders, moved: Path | None = None, device: str = "auto"
) -> dict[str, Any]:
    """Run a stored run's script as it was run then, up to its loop. `moved` is where the script is now.

    Only a run in exact mode can take the `device`; any other needs its own kind.
    """
    identity = history.run_identity
    script = parse(Script, identity.job)
    script = Script(str(moved.absolute()), script.arguments) if moved else script
    if not script.script:
        raise BadValue("this run was not made by a script's file, so its model cannot be built again")
    require_file(Path(script.script))
    folder = Path(identity.job_folder)
    if DEVICE_KEY in identity.facts:
        device = "cpu" if identity.facts[DEVICE_KEY].startswith("CPU ") else "auto"
    with tempfile.TemporaryDirectory(prefix="mesh-") as scratch:
        report = Path(scratch, "report.json")
        orders = Orders(
            device, int(identity.facts.get(THREADS_KEY, 1)), reader=replace(reader, report=str(report))
        )
        cwd = folder if folder.is_dir() else None
        status = subprocess.run(
            script.command, cwd=cwd, env=_environment(orders), stdout=sys.stderr
        ).returncode
        if not report.exists():
            raise MeshError(f"{script.script} exited with status {status} before its loop had done")
        result: dict[str, Any] = json.loads(report.read_bytes())
    if "error" in result:
        raise MeshError(result["error"])
    return result


def script_arguments(job: Path | None, given: Sequence[str] | None) -> tuple[str, ...]:
    if given and not is_script(job):
        raise BadValue(f"unexpected argument {given[0]!r}; only a script takes arguments of its own")
    return tuple(given or ())


def _environment(orders: Orders) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if (name, value) != ONE_BLAS_THREAD}
    return inherited | {ORDERS_VARIABLE: json.dumps(plain(orders))}
