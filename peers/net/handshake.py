"""Find out which process answers at each rank's address, and whether it runs the same job."""

import logging
import math
import os
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from mesh import wire
from mesh.errors import MeshError
from mesh.messages import Hello, Rejection
from mesh.peers.fingerprint import first_difference
from mesh.peers.net.addresses import is_dialable
from mesh.peers.net.directory import Directory
from mesh.peers.net.link import Link, Routes, routes_of
from mesh.peers.net.shared_memory import SharedPages

_log = logging.getLogger("mesh")
_SEEKING_INTERVAL_S = 0.1
_LINKED_INTERVAL_S = 1.0
_ONE_WAY_S = 4.0
_REMEMBERED_CALLERS = 512


@dataclass
class _Remote:
    endpoint: str
    #: The process that answers there, once it is known to match.
    holder: Hello | None = None
    heard_s: float = -math.inf
    greet_s: float = -math.inf
    problem: str = ""
    is_dialled: bool = True
    #: Since when it has answered us without dialling us in turn.
    one_way_s: float = math.inf

    def is_held(self, now_s: float) -> bool:
        """Whether its holder still answers, and so no other process may take its place."""
        return self.holder is not None and now_s - self.heard_s < 2 * _LINKED_INTERVAL_S


class Handshake:
    """When two peers do not match, the newcomer exits with the cause. One that is settled only reports it."""

    def __init__(self, link: Link, rank: int, directory: Directory) -> None:
        self._link, self._rank, self.directory = link, rank, directory
        self.boot = secrets.randbits(64)
        self.fingerprint: dict[str, str] = {}
        self.has_run, self.group = False, 0
        #: Told a rank and its new address.
        self.relocate: Callable[[int, str], None] | None = None
        self.shared: SharedPages | None = None
        #: Where to send to each rank that we know and that knows us.
        self.routes: dict[int, Routes] = {}
        self.remotes: dict[int, _Remote] = {}
        self._started_s, self._has_dialled = time.monotonic(), False
        # When each connection first reached us while we had our fingerprint, by its route.
        self._callers: dict[bytes, float] = {}

    def redial(self, now_s: float) -> None:
        """Follow the directory. Raises MeshError only for an address that was given at the start."""
        wanted, is_first = self.directory.to_dial(now_s), not self._has_dialled
        self._has_dialled = True
        for rank in [rank for rank, remote in self.remotes.items() if wanted.get(rank) != remote.endpoint]:
            self._link.hang_up(rank)
            del self.remotes[rank]
            self._update_routes()
        for rank in wanted.keys() - self.remotes.keys():
            self.remotes[rank] = remote = _Remote(wanted[rank])
            try:
                self._link.dial(rank, remote.endpoint, self.boot)
            except MeshError as error:
                if is_first and not self.directory.announced:
                    raise
                remote.is_dialled = False
                self._report(rank, str(error))

    def greet(self, now_s: float) -> None:
        for rank, remote in self.remotes.items():
            if not remote.is_dialled:
                continue
            is_one_way = remote.holder and rank not in self.routes and now_s - remote.heard_s < _ONE_WAY_S
            remote.one_way_s = min(remote.one_way_s, now_s) if is_one_way else math.inf
            if now_s - remote.one_way_s > _ONE_WAY_S:
                self._tell(
                    rank, f"rank {rank} answers, but does not reach this peer at {self.directory.address}"
                )
            if now_s >= remote.greet_s and self._link.greet(rank, self._hello(now_s)):
                remote.greet_s = now_s + (_LINKED_INTERVAL_S if remote.holder else _SEEKING_INTERVAL_S)
            elif self._link.is_refused(rank):
                self._report(rank, "its handshake fails, so its keys are not ours, or it is not a peer")

    def answer(self, route: bytes, hello: Hello, now_s: float) -> None:
        """Somebody dialled our address."""
        remote, first_s = self.remotes.get(hello.rank), self._callers.get(route, now_s)
        if self.fingerprint:
            self._callers.pop(route, None)
            self._callers[route] = first_s
            if len(self._callers) > _REMEMBERED_CALLERS:
                del self._callers[next(iter(self._callers))]
        self._update_routes()
        if route == routes_of(hello.boot).data:
            return
        if remote and (remote.holder is None or remote.holder.boot != hello.boot):
            # A holder that still answers after the caller appeared is not one that the caller replaces.
            if remote.holder and remote.is_held(now_s) and remote.heard_s > first_s + _LINKED_INTERVAL_S:
                reason = (
                    f"duplicate rank: process {remote.holder.pid} at {remote.endpoint} is rank {hello.rank}"
                )
                self._link.send(route, wire.encode(Rejection(reason)))
                return
            remote.greet_s = min(remote.greet_s, now_s)
        self._consider(hello, now_s)
        self._link.send(route, self._hello(now_s))

    def hear(self, rank: int, hello: Hello, now_s: float) -> bool:
        """The process at a rank's address introduced itself. Return whether it is new, and matches."""
        remote = self.remotes[rank]
        known, remote.holder, remote.heard_s = remote.holder, None, now_s
        is_new = known is None or known.boot != hello.boot
        if hello.boot == self.boot and rank in self.directory.announced:
            self._report(rank, "the address that it gave leads back to this peer")
        elif hello.boot == self.boot:
            raise MeshError(
                f"duplicate rank: --peers gives {remote.endpoint} to rank {rank}, but that is this peer"
            )
        elif hello.rank not in (rank, self._rank) and hello.has_moved:
            # It has taken over the address of a rank that is gone.
            self._consider(hello, now_s)
        elif hello.rank != rank:
            kind = "duplicate rank: " if hello.rank == self._rank else ""
            self._mismatch(rank, f"{kind}it is rank {hello.rank}, not {rank}", hello, now_s)
        elif hello.protocol != wire.PROTOCOL_VERSION:
            cause = f"protocol version differs: got {hello.protocol}, expected {wire.PROTOCOL_VERSION}"
            self._mismatch(rank, cause, hello, now_s)
        elif difference := hello.facts and first_difference(self.fingerprint, hello.facts):
            self._mismatch(rank, difference, hello, now_s)
        elif hello.facts and is_new and self.shared and (obstacle := self.shared.attach(hello)):
            self._report(rank, obstacle)
        elif hello.facts:
            remote.holder = hello
            remote.problem *= now_s - remote.one_way_s > _ONE_WAY_S
        self._update_routes()
        return remote.holder is not None and is_new

    def rejected(self, rank: int, reason: str) -> None:
        """The process at a rank's address will not have us, or cannot be understood."""
        self.remotes[rank].holder = None
        self._update_routes()
        if not self.has_run and (reason.startswith("duplicate rank") or not self._settled()):
            raise MeshError(f"cannot join the peer at {self.remotes[rank].endpoint}: {reason}")
        self._report(rank, reason)

    def _consider(self, hello: Hello, now_s: float) -> None:
        """Dial a peer of our group that we may not be dialling, or not where it is."""
        directory, remote = self.directory, self.remotes.get(hello.rank)
        is_ours = hello.facts == self.fingerprint and hello.protocol == wire.PROTOCOL_VERSION
        is_of_another_run = hello.group and self.group and hello.group != self.group
        if not (self.relocate and is_ours) or is_of_another_run or hello.rank == self._rank:
            return
        is_held = remote and remote.is_held(now_s)
        # Peers may have been given different addresses for one rank, so a mere difference is no move.
        is_announced = hello.has_moved or hello.rank in directory.announced
        if is_announced and not is_held and is_dialable(hello.address):
            self.relocate(hello.rank, hello.address)
        directory.note_call(hello.rank, now_s)

    def _mismatch(self, rank: int, cause: str, theirs: Hello, now_s: float) -> None:
        if not self._settled() and (theirs.settled or theirs.uptime_s >= now_s - self._started_s):
            raise MeshError(f"cannot join the peer at {self.remotes[rank].endpoint}: {cause}")
        self._report(rank, cause)

    def _report(self, rank: int, cause: str) -> None:
        self._tell(rank, f"the peer at {self.remotes[rank].endpoint} is not accepted as rank {rank}: {cause}")

    def _tell(self, rank: int, problem: str) -> None:
        remote = self.remotes[rank]
        if problem != remote.problem:
            _log.warning("%s", problem)
        remote.problem = problem

    def _settled(self) -> bool:
        return self.has_run or bool(self.routes)

    def _hello(self, now_s: float) -> wire.Frame:
        uptime_s, page = now_s - self._started_s, self.shared.descriptor if self.shared else 0
        who = self._rank, self.boot, os.getpid()
        where = self.directory.address, self._rank in self.directory.announced, self.group
        return wire.encode(
            Hello(*who, uptime_s, self._settled(), self.fingerprint, page, wire.PROTOCOL_VERSION, *where)
        )

    def _update_routes(self) -> None:
        routes = {
            rank: routes_of(remote.holder.boot) for rank, remote in self.remotes.items() if remote.holder
        }
        self.routes = {rank: both for rank, both in routes.items() if self._callers.keys() >= set(both)}
