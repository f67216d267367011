"""What the process that runs a script was started to be, and how it reports a failure."""

import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from mesh.errors import BadValue, MeshError, Unreachable
from mesh.kernels import DeviceError
from mesh.peers import logs
from mesh.peers.client import Client
from mesh.peers.launch.cards import card_variables, has_cuda_started, visible_cards
from mesh.peers.launch.cluster.task import find_task
from mesh.peers.launch.script import ORDERS_VARIABLE, REFUSED_STATUS, SCRIPT_FAILED, Orders
from mesh.peers.script.tasks import TaskGroup
from mesh.peers.store.history import read_history
from mesh.schema import parse
from mesh.views.pytorch.runtime import choose_device

_log = logging.getLogger("mesh")
_POLL_S = 0.05


class Place:
    """One process's part in a run."""

    def __init__(self, orders: Orders) -> None:
        self.orders, self.has_joined = orders, False
        task = None if orders.peer or orders.reader else find_task(os.environ.get("MESH_CLUSTER"))
        #: If Slurm or torchrun has started the script itself, several times.
        self.tasks = TaskGroup(task) if task and task.size > 1 else None
        self.rank = orders.peer.settings.rank if orders.peer else task.rank if task else 0
        #: Before the loop, true on rank 0; after it, on one that finished. Never under `mesh verify`.
        self.leader = self.rank == 0 and not orders.reader
        self._blocks = 0

    @property
    def is_peer(self) -> bool:
        """Whether a launcher has made it one of a group."""
        return bool(self.orders.peer or self.tasks)

    @property
    def device(self) -> Any:
        """The torch.device that --device names; by default a GPU, if there is one."""
        device = choose_device(self.orders.device)
        return type(device)("cuda", self.card) if self.card and device.type == "cuda" else device

    @cached_property
    def card(self) -> int:
        """The number of its GPU. That is put first, and so is 0, unless CUDA has started already."""
        if not (self.tasks and (turn := self.tasks.task.local_rank)):
            return 0
        if has_cuda_started():
            return turn % max(1, len(visible_cards()))
        os.environ.update(card_variables(["auto"] * (turn + 1))[-1])
        return 0

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """The leader runs the block first, as for a download, and the others once it has done."""
        peer, self._blocks = self.orders.peer, self._blocks + 1
        if self.tasks:
            with self.tasks.first_on_task_0(self._blocks):
                yield
            return
        done = Path(peer.scratch, f"block-{self._blocks}") if peer and peer.scratch else None
        if peer and not done and self.has_joined and len(peer.endpoints) > 1:
            raise BadValue(
                "after the loop, main_first needs `mesh run`, since peers no longer hear each other"
            )
        # A newcomer comes after the leader's block, and so does a peer that resumes.
        is_late = peer and not done and (peer.join or read_history([Path(peer.state)]))
        while (
            peer
            and not (self.leader or is_late)
            and not (done.exists() if done else self._another_has_joined())
        ):
            time.sleep(_POLL_S)
        try:
            yield
        finally:
            if done and self.leader:
                done.touch()

    def _another_has_joined(self) -> bool:
        assert self.orders.peer
        for endpoint in self.orders.peer.endpoints:
            with suppress(Unreachable):
                return bool(Client(endpoint, keys=self.orders.peer.keys, timeout=0.5).status(digest=False))
        return False


def init() -> Place:
    """This process's `device`, whether it is the `leader`, and `main_first`; before or after the loop."""
    _ = _PLACE.card
    return _PLACE


def exit_at_once(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def report_failures() -> None:
    """For a task, once it has joined. Until then its script may be one that only uses exact mode."""
    sys.excepthook = _report


def _report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """A refusal is one line, as from a daemon. The script's own exceptions keep their tracebacks."""
    if isinstance(error, MeshError | DeviceError):
        _log.error("%s", error)
        exit_at_once(REFUSED_STATUS if isinstance(error, BadValue | DeviceError) else 1)
    _usual_report(kind, error, trace)
    _log.error(
        "%s %d: %s: %s", SCRIPT_FAILED, _PLACE.rank, kind.__name__, " ".join(str(error).split())[:1000]
    )


# The script's own children are no peers.
_PLACE = Place(parse(Orders, json.loads(os.environ.pop(ORDERS_VARIABLE, "{}"))))
_usual_report = sys.excepthook
if _peer := _PLACE.orders.peer:
    logs.configure(_peer.logs_json, None if _peer.join else _PLACE.rank, _peer.is_quiet)
    sys.excepthook = _report
