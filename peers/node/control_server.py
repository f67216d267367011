"""Answer whatever arrives at a peer's address, within a bounded share of the time while it trains."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mesh import wire
from mesh.core import Lockstep
from mesh.errors import BadMessage, MeshError, Refused
from mesh.kernels import DeviceError
from mesh.limits import MAX_PENDING_REQUESTS, MAX_REQUEST_BYTES
from mesh.messages import Hello, Phase, Rejection, Reply, Request
from mesh.page import LOSS_RING
from mesh.peers.net.handshake import Handshake
from mesh.peers.net.keys import Role
from mesh.peers.net.link import LARGE_FRAME_BYTES, Call, Link
from mesh.peers.node.budget import Budget
from mesh.peers.node.commands import COMMANDS, Command, InitialState, Needs, RequestContext, Status
from mesh.peers.node.status import Reporter
from mesh.schema import parse, suggest
from mesh.snapshot import LARGE_STATE_BYTES

if TYPE_CHECKING:
    from mesh.views.spec.workload import Workload

_CALLS_A_TURN = 64
_REMEMBERED_REPLIES = 1024
_TRAINING = (Phase.RUNNING, Phase.REPLAYING, Phase.CATCHING_UP)
# In these, a digest comes without a step, so a status waits for it. In others it waits only so long.
_STILL = (Phase.STARTING, Phase.PAUSED, Phase.FINISHED, Phase.HALTED)
_DIGEST_WAIT_S = 0.5


class ControlServer:
    """For the thread that holds the peer's lock."""

    def __init__(self, link: Link, handshake: Handshake, reporter: Reporter, folder: Path) -> None:
        self._folder = folder
        self._link, self._handshake, self._reporter = link, handshake, reporter
        self._served: tuple[Lockstep, Workload] | None = None
        self._queue: dict[str, Command] = {}
        self._pending: dict[str, bytes] = {}
        self._answered: dict[str, Reply] = {}
        # The connection to which each large reading went.
        self._sent: dict[str, bytes] = {}
        # By route and id, the statuses that wait for a digest, and until when.
        self._statuses: dict[tuple[bytes, str], tuple[Status, float]] = {}
        self._calls, self._digests, self._readings = Budget(0.05), Budget(0.05), Budget(0.25)

    @property
    def has_work(self) -> bool:
        return bool(self._queue or self._statuses)

    def open(self, core: Lockstep, program: "Workload") -> None:
        self._served = core, program

    def takes_calls(self, now_s: float) -> bool:
        return self._may_spend(self._calls, now_s)

    def serve(self, is_main: bool) -> bool:
        """Take calls, and do what this thread can. Return whether the core needs a tick."""
        for _ in range(_CALLS_A_TURN):
            began_s = time.monotonic()
            if not self.takes_calls(began_s) or not (call := self._link.next_call()):
                break
            try:
                answer: Reply | Rejection | None = self._take(call)
            except MeshError as error:
                answer = Rejection(str(error))
            if answer:
                self._link.send(call.route, wire.encode(answer))
            self._spend(self._calls, began_s)
        if self._served is None:
            return False
        must_tick = False
        for request, command in list(self._queue.items()):
            # The control thread may have taken it meanwhile.
            if request in self._queue and self._is_due(command, is_main):
                del self._queue[request]
                self._run(
                    request,
                    command,
                    RequestContext(*self._served, self._handshake, request, time.monotonic()),
                )
                must_tick = True
        if self._statuses:
            self._answer_statuses(self._served[0], is_main)
        return must_tick

    def reply(self, reply: Reply, remember: bool = True) -> None:
        if remember:
            _remember(self._answered, reply.id, reply)
        if route := self._pending.pop(reply.id, None):
            self._link.send(route, frame := wire.encode(reply))
            if len(frame) >= LARGE_FRAME_BYTES:
                _remember(self._sent, reply.id, route)

    def close(self, cause: str) -> None:
        for request in list(self._pending):
            self.reply(Reply(request, error=f"the peer is exiting: {cause}"))

    def _may_spend(self, budget: Budget, now_s: float) -> bool:
        return now_s >= budget.open_s or not self._is_training()

    def _spend(self, budget: Budget, began_s: float) -> None:
        if self._is_training():
            budget.spend(began_s, time.monotonic())

    def _is_training(self) -> bool:
        return self._served is not None and self._served[0].phase in _TRAINING

    def _is_due(self, command: Command, is_main: bool) -> bool:
        assert self._served
        if command.needs is Needs.NOTHING:
            return True
        core = self._served[0]
        if not is_main or core.phase is Phase.STARTING:
            return False
        # Inside a script's step, it waits for the step's end, unless that may never come.
        if not core.is_intact and core.phase in (*_TRAINING, Phase.COPYING):
            return False
        return command.needs is Needs.STATE or self._may_spend(self._readings, time.monotonic())

    def _run(self, request: str, command: Command, context: RequestContext) -> None:
        try:
            if command.needs_run:
                context.core.require_run(context.now_s)
            # A result that is known at once is only a reading, so a retry may simply read again.
            if (result := command.run(context)) is not None:
                self.reply(Reply(request, result), remember=False)
        except (MeshError, DeviceError) as error:
            self.reply(Reply(request, error=str(error)))
        if command.needs is Needs.TIME:
            self._spend(self._readings, context.now_s)

    def _answer_statuses(self, core: Lockstep, is_main: bool) -> None:
        now_s = time.monotonic()
        training = (status := core.status(now_s)).training
        # A large state is not hashed for a status while it trains.
        is_worth_it = status.phase not in _TRAINING or bool(
            training and training.state_bytes < LARGE_STATE_BYTES
        )
        has_digest, phase = bool(training and training.digest), status.phase
        if is_main and is_worth_it and training and core.is_intact and self._may_spend(self._digests, now_s):
            has_digest = bool(core.take_digest()) and core.phase is not Phase.STARTING
            self._spend(self._digests, now_s)
        is_held_up = not core.is_intact and phase not in _TRAINING
        may_wait = is_worth_it and not (status.is_stuck or is_held_up)
        for (route, request), (command, deadline_s) in list(self._statuses.items()):
            if has_digest or not (may_wait and (now_s < deadline_s or phase in _STILL)):
                del self._statuses[route, request]
                self._link.send(route, wire.encode(self._status(request, command)))

    def _status(self, request: str, command: Status) -> Reply:
        losses = LOSS_RING if command.losses else 1
        status = self._served[0].status(time.monotonic(), losses) if self._served else None
        return Reply(request, self._reporter.fields(status, command.digest, command.losses))

    def _take(self, call: Call) -> Reply | None:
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
            return self._admit(call, message)
        except MeshError as error:
            return Reply(message.id, error=str(error))

    def _admit(self, call: Call, request: Request) -> Reply | None:
        kind = COMMANDS.get(request.command)
        if kind is None:
            raise Refused(f"unknown command {request.command!r}; {suggest(request.command, COMMANDS)}")
        _require(kind.role, call.role, f"send {request.command}")
        command, still_at_it = parse(kind, request.arguments), Reply(request.id, final=False)
        if isinstance(command, Status):
            if (call.route, request.id) in self._statuses:
                return still_at_it
            has_state = self._served is not None and self._served[0].phase is not Phase.IDLE
            if not (command.digest and has_state) or len(self._statuses) >= MAX_PENDING_REQUESTS:
                return self._status(request.id, command)
            self._statuses[call.route, request.id] = command, time.monotonic() + _DIGEST_WAIT_S
            return None
        if not request.id:
            raise Refused("a request needs an id")
        if request.id in self._answered:
            return self._answered[request.id]
        # The client asks again until the whole of a large reply is in. On this connection, it will be.
        if self._sent.get(request.id) == call.route:
            return None
        if isinstance(command, InitialState):
            self._pending[request.id] = call.route
            self.reply(Reply(request.id, command.read(self._folder)), remember=False)
            return None
        is_new = request.id not in self._pending
        if is_new:
            if len(self._pending) >= MAX_PENDING_REQUESTS:
                raise Refused(
                    f"this peer already has {MAX_PENDING_REQUESTS} requests pending; try again later"
                )
            self._queue[request.id] = command
        self._pending[request.id] = call.route
        return None if is_new else still_at_it


def _remember(recent: dict[str, Any], request: str, value: object) -> None:
    recent[request] = value
    if len(recent) > _REMEMBERED_REPLIES:
        del recent[next(iter(recent))]


def _require(needed: Role, role: Role, action: str) -> None:
    if role < needed:
        article = "an" if role is Role.OPERATOR else "a"
        raise Refused(
            f"{article} {role.name.lower()}'s key may not {action}; that takes the {needed.name.lower()} key"
        )
