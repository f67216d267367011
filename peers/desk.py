"""Answer whatever arrives at a daemon's address, also while its main thread is loading or computing."""

import threading
import time
from collections import deque
from itertools import islice
from typing import TYPE_CHECKING

from mesh import wire
from mesh.errors import BadMessage, MeshError, Refused
from mesh.kernels import DeviceError
from mesh.limits import MAX_PENDING_REQUESTS, MAX_REQUEST_BYTES
from mesh.lockstep import Lockstep
from mesh.messages import Hello, Rebuff, Reply, Request
from mesh.peers.commands import COMMANDS, Command, Scene, Status
from mesh.peers.handshake import Handshake
from mesh.peers.keys import Role
from mesh.peers.link import Call, Link
from mesh.peers.status import Reporter
from mesh.schema import parse, suggest

if TYPE_CHECKING:
    from mesh.views.programs import Served

# How long the main thread may stay away before the stand-in answers for it.
_PATIENCE_S = 0.2
_STAND_IN_INTERVAL_S = 0.05
_REMEMBERED_REPLIES = 1024


class Desk:
    def __init__(self, link: Link, handshake: Handshake, reporter: Reporter) -> None:
        self._link, self._handshake, self._reporter = link, handshake, reporter
        self.machine: Lockstep | None = None
        #: When the main thread last looked for calls.
        self.attended_s = 0.0
        self.lock = threading.RLock()
        self._queue: deque[tuple[str, Command]] = deque()
        self._pending: dict[str, bytes] = {}
        self._answered: dict[str, Reply] = {}
        self._closing = threading.Event()
        self._stand_in = threading.Thread(target=self._stand_in_for_main, name="desk", daemon=True)
        self._stand_in.start()

    @property
    def has_work(self) -> bool:
        return bool(self._queue)

    def serve(self, machine: Lockstep, program: "Served") -> None:
        """Take waiting calls and carry them out. For the main thread."""
        self._take_calls(busy=False)
        while self._queue:
            request, command = self._queue.popleft()
            try:
                if command.needs_run:
                    machine.require_run()
                result = command.run(Scene(machine, program, request, time.monotonic()))
                # A result that is known at once is only a reading, so a retry may simply read again.
                if result is not None:
                    self.reply(Reply(request, result), remember=False)
            except (MeshError, DeviceError) as error:
                self.reply(Reply(request, error=str(error)))

    def reply(self, reply: Reply, remember: bool = True) -> None:
        with self.lock:
            if remember:
                self._answered[reply.id] = reply
                if len(self._answered) > _REMEMBERED_REPLIES:
                    del self._answered[next(iter(self._answered))]
            if route := self._pending.pop(reply.id, None):
                self._link.send(route, wire.encode(reply))

    def close(self, cause: str) -> None:
        self._closing.set()
        self._stand_in.join()
        for request in list(self._pending):
            self.reply(Reply(request, error=f"the peer is exiting: {cause}"))

    def _stand_in_for_main(self) -> None:
        while not self._closing.wait(_STAND_IN_INTERVAL_S):
            if time.monotonic() - self.attended_s > _PATIENCE_S:
                self._take_calls(busy=True)

    def _take_calls(self, busy: bool) -> None:
        with self.lock:
            for call in islice(iter(self._link.next_call, None), 64):
                try:
                    answer: Reply | Rebuff | None = self._take(call, busy)
                except MeshError as error:
                    answer = Rebuff(str(error))
                if answer:
                    self._link.send(call.route, wire.encode(answer))

    def _take(self, call: Call, busy: bool) -> Reply | None:
        if len(call.frame) > MAX_REQUEST_BYTES:
            raise BadMessage(
                f"oversized message: {len(call.frame)} bytes, and the limit is {MAX_REQUEST_BYTES}"
            )
        message = wire.decode(call.frame)
        if isinstance(message, Hello):
            _require(Role.PEER, call.role, "join the group")
            self._handshake.answer(call.route, message, time.monotonic())
            return None
        if not isinstance(message, Request):
            raise BadMessage(f"malformed message: expected a request, got {type(message).__name__}")
        try:
            return self._admit(call, message, busy)
        except MeshError as error:
            return Reply(message.id, error=str(error))

    def _admit(self, call: Call, request: Request, busy: bool) -> Reply | None:
        kind = COMMANDS.get(request.command)
        if kind is None:
            raise Refused(f"unknown command {request.command!r}; {suggest(request.command, COMMANDS)}")
        _require(kind.role, call.role, f"send {request.command}")
        command = parse(kind, request.arguments)
        if isinstance(command, Status):
            return Reply(
                request.id, self._reporter.status(self.machine, command.digest, command.losses, busy)
            )
        if not request.id:
            raise Refused("a request needs an id")
        if request.id in self._answered:
            return self._answered[request.id]
        is_new = request.id not in self._pending
        if is_new:
            if len(self._pending) >= MAX_PENDING_REQUESTS:
                raise Refused(
                    f"this peer already has {MAX_PENDING_REQUESTS} requests pending; try again later"
                )
            self._queue.append((request.id, command))
        self._pending[request.id] = call.route
        return None if is_new and not busy else Reply(request.id, final=False)


def _require(needed: Role, role: Role, action: str) -> None:
    if role < needed:
        raise Refused(
            f"a {role.name.lower()}'s key may not {action}; that takes the {needed.name.lower()} key"
        )
