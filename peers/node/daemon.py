"""The daemon: a peer with a process of its own."""

import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING

from mesh.core import Status
from mesh.peers import logs
from mesh.peers.node.heap import tune_for_training
from mesh.peers.node.peer import Peer, PeerOptions
from mesh.peers.tether import Tether

if TYPE_CHECKING:
    from mesh.views.spec.workload import Workload

_LARGE_WIDTH = 1 << 25
_POLL_S, _RECENT_S = 0.05, 5.0


def run_daemon(options: PeerOptions, load: Callable[[], "Workload"], is_tethered: bool) -> None:
    """Until `mesh stop` or a signal; or if tethered, until standard input closes, as when a launcher dies."""
    is_running, tether = True, Tether()

    def terminate(_number: int, _frame: FrameType | None) -> None:
        """Stop after this step. A second Ctrl-C does not wait for it."""
        nonlocal is_running
        is_running = False
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def note_unraisable(failure: "sys.UnraisableHookArgs") -> None:
        """An interrupt that lands in a finaliser cannot end the loading, so the peer stops after that."""
        if isinstance(failure.exc_value, KeyboardInterrupt):
            terminate(signal.SIGINT, None)
        else:
            sys.__unraisablehook__(failure)

    sys.unraisablehook = note_unraisable
    _on_signals(signal.default_int_handler)
    if is_tethered:
        tether.start()
    with suppress(KeyboardInterrupt), Peer(options, load, logs.name_rank) as peer:
        _on_signals(terminate)
        tether.is_working = lambda: is_working(peer.status)
        job = peer.program.job
        tune_for_training(bool(job and job.model.layers) and peer.program.width >= _LARGE_WIDTH)
        while is_running and not peer.poll(_POLL_S).has_stopped:
            pass


def is_working(status: Status) -> bool | None:
    """An old status means that the peer hangs with its lock held."""
    is_recent = time.monotonic() - status.taken_s < _RECENT_S
    return not status.is_stuck if status.activity and is_recent else None


def _on_signals(handler: Callable[[int, FrameType | None], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, handler)
