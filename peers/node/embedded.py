"""A peer inside a caller's own loop: the caller asks for the next step, and hands in its gradients."""

import logging
from collections.abc import Callable, Generator

from mesh.errors import MeshError
from mesh.messages import Phase
from mesh.peers.node.peer import Peer
from mesh.views.caller import CallerProgram, coroutine

_log = logging.getLogger("mesh")
_POLL_S = 0.05


class _Over(BaseException):
    pass


def steps(program: CallerProgram, drive: Callable[[], object]) -> Generator[int, None, None]:
    """Each step as it falls due, until `drive` returns. That runs the peer, as a coroutine of the caller.

    Its exceptions reach the caller inside `next` or `all_reduce`. If the caller leaves, it is unwound.
    """

    def run() -> None:
        drive()
        raise _Over

    program.peer = peer = coroutine(run)
    try:
        while True:
            yield program.next_step()
    except _Over:
        return
    finally:
        if peer:
            peer.throw()


def train(peer: Peer, is_wanted: Callable[[], bool] = lambda: True, lingers: bool = False) -> bool:
    """Poll until the group has finished and compared its states, or until the peer is stopped. Say which.

    One that `lingers` goes on serving clients for as long as it is wanted.
    """
    told = ""
    while not (status := peer.poll(_POLL_S)).has_stopped and is_wanted():
        if status.is_over and not lingers:
            break
        if status.training and (wait := status.training.wait).is_trouble and wait.cause != told:
            _log.warning("this peer waits for %s", told := wait.cause)
    if status.is_over and status.phase is Phase.HALTED and not lingers:
        raise MeshError("; ".join(status.troubles))
    return status.phase is Phase.FINISHED and (status.is_over or lingers)
