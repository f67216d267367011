"""The daemon: a thin loop that gives the state machine its sockets, its disk and the time."""

import ctypes
import gc
import logging
import random
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from mesh import wire
from mesh.control.context import Settings
from mesh.core.lockstep import Lockstep
from mesh.errors import BadMessage, Evicted, WrongVersion
from mesh.limits import MAX_SHARDS
from mesh.messages import Gradients, Heartbeat, Hello, Phase, Rejection, Reply, Request
from mesh.peers.net.handshake import Handshake
from mesh.peers.net.keys import Keys
from mesh.peers.net.link import LARGE_FRAME_BYTES, Link, libzmq_addresses
from mesh.peers.net.shared_memory import SharedMemorySteps, SharedPages
from mesh.peers.node.control_server import ControlServer
from mesh.peers.node.control_thread import ControlThread
from mesh.peers.node.status import Reporter
from mesh.peers.store.folder import StateFolder
from mesh.peers.store.ledger import RunIdentity
from mesh.peers.store.loss_writer import LossLogWriter
from mesh.peers.tether import Tether
from mesh.schema import plain
from mesh.state.activity import UNMEASURED_TIMEOUTS
from mesh.tree import most_subtrees

if TYPE_CHECKING:
    from mesh.views.spec.workload import Workload

_log = logging.getLogger("mesh")
_LOOK_INTERVAL_S = 0.002
_TICK_INTERVAL_S = 0.05
_FLUSH_INTERVAL_S = 0.5
_FRAMES_A_TURN = 32
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Options:
    settings: Settings
    endpoints: Sequence[str]
    state: Path
    job: Path | None = None
    device: str = "cpu"
    threads: int = 1
    bind: str | None = None
    keys: Path | None = None
    insecure: bool = False
    #: Where to serve Prometheus metrics.
    metrics: tuple[str, int] | None = None
    #: Exit when standard input closes, as it does when a launcher dies.
    tethered: bool = False
    #: The job file's bytes as a launcher read them, to use in place of what it holds now.
    job_text: bytes | None = None


def run_daemon(options: Options) -> None:
    settings, rank = (
        replace(options.settings, clock_offset_s=time.time() - time.monotonic()),
        options.settings.rank,
    )
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)
    tether = Tether()
    if options.tethered:
        tether.start()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        address = options.bind or options.endpoints[rank]
        keys = Keys(options.keys) if options.keys else None
        link = Link(address, keys, options.insecure, settings.timeout_s, settings.peers)
        stack.callback(link.close)
        folder = StateFolder(options.state)
        stack.callback(folder.close)
        handshake = Handshake(link, rank, options.endpoints)
        reporter = Reporter(rank, options.endpoints, folder, handshake)
        server = ControlServer(link, handshake, reporter)
        stack.push(lambda _kind, error, _trace: server.close(str(error or "") or "it was told to stop"))
        control_thread = ControlThread(lambda: server.serve(is_main=False), settings.timeout_s)
        stack.callback(control_thread.close)
        if options.metrics:
            from mesh.peers.node.metrics import serve_metrics

            serve_metrics(*options.metrics, reporter.publish())
        # The control thread answers from here on, so the slow imports come only now.
        from mesh.peers.fused.sockets import SocketSteps
        from mesh.views.cubic import Cubic
        from mesh.views.programs import load_program

        program = load_program(options.job, options.device, options.threads, options.job_text)
        facts = program.fingerprint
        job_folder = str(options.job.absolute().parent) if options.job else ""
        folder.claim(RunIdentity(rank, settings.peers, facts, plain(program.job), job_folder))
        machine = Lockstep(settings, program, folder, random.Random(), time.monotonic())
        reporter.program = program
        slot_bytes = wire.GRADIENTS_HEADER_BYTES + most_subtrees(MAX_SHARDS) * program.width * 4
        if settings.shares_memory:
            handshake.shared = SharedPages(rank, handshake.boot, slot_bytes)
        held: list[tuple[int, wire.Frame]] = []
        if isinstance(program, Cubic) and not settings.recheck:
            if handshake.shared:
                machine.rounds.fused = SharedMemorySteps(rank, handshake.shared, program)
            elif program.backend.name == "cpu" and settings.peers > 1 and libzmq_addresses():
                machine.rounds.fused = lane = SocketSteps(
                    rank, link, handshake, program, machine.auditor.record
                )
                held = lane.held
        link_kind = "shm" if settings.shares_memory else "zmq"
        daemon = Daemon(machine, program, link, handshake, server, reporter, folder, control_thread, held)
        tether.is_working = lambda: not machine.activity.is_stuck if machine.activity.name else None
        control_thread.lock.acquire()
        link.dial(
            {other: seat.endpoint for other, seat in handshake.seats.items()}, handshake.boot, slot_bytes
        )
        handshake.fingerprint = {"the number of peers": str(settings.peers), "--link": link_kind, **facts}
        _log.info("listening on %s, with %s", link.address, program.backend.description)
        daemon.run()


def _keep_freed_memory() -> None:
    """glibc would hand each round's buffers back to the kernel, and fault their pages in again."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 32 << 20)
        set_option(_M_TRIM_THRESHOLD, 256 << 20)


class Daemon:
    def __init__(
        self,
        machine: Lockstep,
        program: "Workload",
        link: Link,
        handshake: Handshake,
        server: ControlServer,
        reporter: Reporter,
        folder: StateFolder,
        control_thread: ControlThread,
        held: list[tuple[int, wire.Frame]],
    ) -> None:
        """An express may leave frames in `held`, by rank."""
        self._machine, self._program, self._link = machine, program, link
        self._handshake, self._server, self._reporter = handshake, server, reporter
        self._context, self._shared, self._control_thread = machine.context, handshake.shared, control_thread
        self._folder, self._loss_writer = folder, LossLogWriter(folder.path, machine)
        self._context.flush, self._context.room, self._held = self._send, self._room, held
        self._tick_interval_s = min(_TICK_INTERVAL_S, machine.control.interval_s)
        self._tick_due_s = self._flush_due_s = 0.0
        self._running = True
        self._complaints: dict[int, str] = {}

    def run(self) -> None:
        """The caller holds the control thread's lock."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._terminate)
        # Numba leaves many objects behind. A collection that walked them would stall a round.
        gc.freeze()
        _keep_freed_memory()
        machine, link, control_thread = self._machine, self._link, self._control_thread
        rounds, clock, look_due_s = machine.rounds, time.monotonic, 0.0
        machine.activity.release, machine.activity.acquire = (
            control_thread.lock.release,
            control_thread.lock.acquire,
        )
        control_thread.act = self._attend
        self._server.open(machine, self._program)
        self._tick()
        while self._running:
            now_s = clock()
            if now_s >= look_due_s:
                self._look(0.0)
                now_s = clock()
                look_due_s = now_s + _LOOK_INTERVAL_S
            if self._work(now_s):
                continue
            if not rounds.missing:
                self._tick()
            elif (rank := link.spin(rounds.partners, now_s)) is not None:
                if self._receive(rank, *link.receive(rank)):
                    self._tick()
                continue
            if not self._work(clock()):
                self._look(self._tick_interval_s)
        self._loss_writer.flush()
        machine.close(clock())
        machine.activity.call_once("writing a checkpoint", self._folder.drain)
        if machine.evicted:
            raise Evicted(self._context.rank)
        _log.info("stopping at step %d", machine.replica.step)

    def _terminate(self, _number: int, _frame: FrameType | None) -> None:
        """Stop after this step. A second Ctrl-C does not wait for it."""
        self._running = False
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def _work(self, now_s: float) -> bool:
        moved = self._machine.work(now_s)
        if self._context.messages:
            self._send()
        if self._loss_writer.is_due:
            self._loss_writer.follow()
        if self._held:
            must_tick = [self._receive(rank, frame, b"") for rank, frame in self._held]
            self._held.clear()
            if any(must_tick):
                self._tick()
        return moved

    def _look(self, wait_s: float) -> None:
        """Take what has arrived on any socket."""
        server, link, control_thread = self._server, self._link, self._control_thread
        if control_thread.failure:
            raise control_thread.failure
        control_thread.attended_s = now_s = time.monotonic()
        takes_calls = server.takes_calls(now_s)
        if server.has_work or not takes_calls:
            wait_s = min(wait_s, _LOOK_INTERVAL_S)
        called, control, data = link.ready(wait_s, takes_calls)
        if control:
            for rank, frame in link.control_frames(control):
                self._receive(rank, frame, b"")
            self._tick()
        must_tick = (called or server.has_work) and server.serve(is_main=True)
        for rank in data:
            for _ in range(_FRAMES_A_TURN):
                must_tick |= self._receive(rank, *link.receive(rank))
                if not link.has_frame(rank):
                    break
        if must_tick or self._context.news or time.monotonic() >= self._tick_due_s:
            self._tick()

    def _tick(self) -> None:
        now_s = time.monotonic()
        if now_s >= self._flush_due_s or self._machine.phase is not Phase.RUNNING:
            self._flush_due_s = now_s + _FLUSH_INTERVAL_S
            self._loss_writer.flush()
        self._tick_due_s = now_s + self._tick_interval_s
        self._advance(self._machine.tick, now_s)

    def _attend(self) -> None:
        """On the control thread's thread, while the main one is inside a long call. Gradients stay in their queue."""
        for rank, frame in self._link.control_frames():
            self._receive(rank, frame, b"")
        self._server.serve(is_main=False)
        self._advance(self._machine.attend, time.monotonic())

    def _advance(self, tick: Callable[[float], None], now_s: float) -> None:
        machine, context = self._machine, self._context
        self._handshake.has_run = bool(machine.log.run)
        self._handshake.greet(now_s)
        context.is_sending = self._is_sending(now_s)
        tick(now_s)
        self._reporter.observe(machine, time.monotonic())
        self._send()
        for reply in context.replies:
            self._server.reply(reply)
        for note in context.notes:
            self._loss_writer.note(note)
        for level, lines in ((logging.INFO, context.events), (logging.WARNING, context.notes)):
            for line in lines:
                _log.log(level, "%s", line)
            lines.clear()
        context.replies.clear()
        if machine.run_control.stopped or machine.evicted:
            self._running = False

    def _is_sending(self, now_s: float) -> bool:
        stuck_s = now_s - UNMEASURED_TIMEOUTS * self._context.settings.timeout_s
        return any(
            (self._link.sending_since(routes.data) or stuck_s) > stuck_s
            and self._machine.contacts.takes_part(rank, now_s)
            for rank, routes in self._handshake.routes.items()
        )

    def _room(self, step: int, size: int) -> memoryview:
        if not self._shared or self._program.backend.name == "cuda":
            return self._program.backend.staging(size)
        # A message that is still queued may lie in this very slot.
        self._send()
        return self._shared.room(step, size)

    def _send(self) -> None:
        routes, send = self._handshake.routes, self._link.send
        for ranks, message in self._context.messages:
            if self._shared and type(message) is Gradients:
                message = self._shared.deposit(message)
            if type(message) is Gradients and len(message.payload) >= LARGE_FRAME_BYTES:
                frame: wire.Frame = wire.gradients_header(message)
                payload = message.payload
            else:
                frame, payload = wire.encode(message), None
            for rank in ranks:
                if rank in routes:
                    send(
                        routes[rank].control if type(message) is Heartbeat else routes[rank].data,
                        frame,
                        payload,
                    )
        self._context.messages.clear()

    def _receive(self, rank: int, frame: wire.Frame, payload: wire.Frame) -> bool:
        """Take one frame from a rank. Return whether a tick must follow."""
        machine, handshake, now_s = self._machine, self._handshake, time.monotonic()
        try:
            message = wire.decode(frame, payload)
            if type(message) is Gradients and handshake.seats[rank].holder:
                gradients = (
                    self._shared.collect(rank, message) if message.is_shared and self._shared else message
                )
                if gradients:
                    machine.receive(rank, gradients, now_s)
                return False
            if isinstance(message, Hello):
                if not message.facts:
                    machine.contacts.all[rank].loading_s = now_s
                if handshake.hear(rank, message, now_s):
                    machine.connect(rank)
            elif isinstance(message, Rejection):
                handshake.rejected(rank, message.reason)
            elif handshake.seats[rank].holder and not isinstance(message, Request | Reply):
                machine.receive(rank, message, now_s)
        except WrongVersion as error:
            handshake.rejected(rank, str(error))
        except BadMessage as error:
            if self._complaints.get(rank) != str(error):
                _log.warning("dropped a frame from rank %d: %s", rank, error)
            self._complaints[rank] = str(error)
        return True
