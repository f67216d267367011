"""Agree on a script's initial state: the first peer's, which every peer then keeps."""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mesh.errors import Refused, StorageError, Unreachable
from mesh.peers.client import Client
from mesh.peers.net.keys import Role
from mesh.peers.node.peer import PeerOptions
from mesh.peers.store import initial
from mesh.peers.store.history import read_history
from mesh.program import Piece
from mesh.views.pytorch.loop.program import LoopProgram

_POLL_S, _WARNING_S = 0.05, 20.0


def give_initial(program: LoopProgram, path: Path) -> None:
    program.initial = partial(initial.read, path)
    program.fingerprint["the initial state"] = initial.digest_in(path)


def settle_initial(program: LoopProgram, options: PeerOptions, is_wanted: Callable[[], bool]) -> None:
    """Rank 0 may have lost its folder, so it takes its own only once no other peer has one."""
    folder, rank = options.state, options.settings.rank
    if (path := initial.find([folder])) and read_history([folder]) is None:
        path.unlink()
        path = None
    others = [
        _Donor(ep, keys=options.keys, timeout=1) for at, ep in enumerate(options.endpoints) if at != rank
    ]
    own, warning_s = [] if path else program.state.save(), time.monotonic() + _WARNING_S
    digest = initial.digest_of(own)
    if path is None and options.join:
        if (pieces := _Donor(options.join, keys=options.keys).fetch(own, digest)) is None:
            raise Refused("its group does not run a script")
        path = initial.write(folder, pieces)
    while path is None:
        answered = 0
        for donor in others:
            try:
                if (pieces := donor.fetch(own, digest)) is not None:
                    path = initial.write(folder, pieces)
                    break
                answered += 1
            except Unreachable:
                continue
        if path is None and rank == 0 and answered == len(others):
            path = initial.write(folder, own)
        elif path is None:
            if not is_wanted():
                raise SystemExit(0)
            if time.monotonic() > warning_s:
                warning_s = float("inf")
                logging.getLogger("mesh").warning(
                    "this peer waits for the others, to learn the initial state"
                )
            time.sleep(_POLL_S)
    give_initial(program, path)


class _Donor(Client):
    _roles = (Role.PEER,)

    def fetch(self, own: list[Piece], own_digest: str) -> list[Piece] | None:
        """None if that peer has no initial state yet."""
        head = self._call("initial_state", offset=None)
        if not head["digest"] or head["digest"] == own_digest:
            return own if head["digest"] else None
        pieces: list[Piece] = []
        self.timeout = 60
        while data := self._call("initial_state", offset=sum(map(len, pieces)))["data"]:
            pieces.append(data)
        if initial.digest_of(pieces) != head["digest"]:
            raise StorageError(f"the initial state at {self.endpoint} fails its digest")
        return pieces
