"""What the process that runs a script was started to be, and how it reports a failure."""

import json
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from mesh.errors import BadValue, MeshError, Unreachable
from mesh.kernels import DeviceError
from mesh.peers import logs
from mesh.peers.client import Client
from mesh.peers.launch.script import ORDERS_VARIABLE, REFUSED_STATUS, SCRIPT_FAILED, Orders
from mesh.schema import parse
from mesh.views.pytorch.runtime import choose_device

_log = logging.getLogger("mesh")
_POLL_S = 0.05


class Place:
    """One process's part in a run."""

    def __init__(self, orders: Orders) -> None:
        self.orders, self.has_joined = orders, False
        self.rank = orders.peer.settings.rank if orders.peer else 0
        #: Before the loop, true on rank 0; after it, on one that finished. Never under `mesh verify`.
        self.leader = self.rank == 0 and not orders.reader
        self._blocks = 0

    @property
    def device(self) -> Any:
        """The torch.device that --device names; by default a GPU, if there is one."""
        return choose_device(self.orders.device)

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """The leader runs the block first, as for a download, and the others once it has done."""
        peer, self._blocks = self.orders.peer, self._blocks + 1
        done = Path(peer.scratch, f"block-{self._blocks}") if peer and peer.scratch else None
        if peer and not done and self.has_joined and len(peer.endpoints) > 1:
            raise BadValue(
                "after the loop, main_first needs `mesh run`, since peers no longer hear each other"
            )
        while peer and not self.leader and not (done.exists() if done else self._another_has_joined()):
            time.sleep(_POLL_S)
        yield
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
    return _PLACE


def exit_at_once(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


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
    logs.configure(_peer.logs_json, _PLACE.rank, _peer.is_quiet)
    sys.excepthook = _report
