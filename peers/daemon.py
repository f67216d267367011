"""The daemon: a thin loop that gives the state machine its sockets, its disk and the time."""

import ctypes
import gc
import logging
import os
import random
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from mesh import wire
from mesh.context import Settings
from mesh.errors import BadMessage, MeshError, WrongVersion
from mesh.kernels import NUMERICS_VERSION
from mesh.limits import MAX_SHARDS
from mesh.lockstep import Lockstep
from mesh.messages import Beacon, Hello, Phase, Rebuff, Reply, Request, Sums
from mesh.peers.child import EXIT_WAIT_S
from mesh.peers.chronicler import Chronicler
from mesh.peers.desk import Desk
from mesh.peers.folder import StateFolder
from mesh.peers.handshake import Handshake
from mesh.peers.keys import Keys
from mesh.peers.ledger import Charter
from mesh.peers.link import LARGE_FRAME_BYTES, Link, libzmq_addresses
from mesh.peers.shared import PageLane, SharedPages
from mesh.peers.status import Reporter
from mesh.schema import plain
from mesh.tree import most_subtrees

if TYPE_CHECKING:
    from mesh.views.programs import Served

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


def run_daemon(options: Options) -> None:
    settings, rank = options.settings, options.settings.rank
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)
    if options.tethered:
        threading.Thread(target=_terminate_at_end_of_input, daemon=True).start()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        address = options.bind or options.endpoints[rank]
        keys = Keys(options.keys) if options.keys else None
        link = Link(address, keys, options.insecure, settings.timeout_s, settings.peers)
        stack.callback(link.close)
        folder = StateFolder(options.state)
        stack.callback(folder.close)
        handshake = Handshake(link, rank, options.endpoints)
        reporter = Reporter(rank, options.endpoints, folder, handshake)
        desk = Desk(link, handshake, reporter)
        stack.push(lambda _kind, error, _trace: desk.close(str(error or "") or "it was told to stop"))
        if options.metrics:
            from mesh.peers.metrics import serve_metrics

            serve_metrics(*options.metrics, lambda: reporter.status(desk.machine, False, False, busy=True))
        # The desk answers from here on, so the slow imports come only now.
        from mesh.peers.lane import SocketLane
        from mesh.views.cubic import Cubic
        from mesh.views.programs import load_program

        program = load_program(options.job, options.device, options.threads)
        facts = {"numerics version": str(NUMERICS_VERSION), **program.facts}
        job_folder = str(options.job.absolute().parent) if options.job else ""
        folder.claim(Charter(rank, settings.peers, facts, plain(program.job), job_folder))
        machine = Lockstep(settings, program, folder, random.Random(), time.monotonic())
        reporter.device, reporter.device_name = program.tier.name, program.tier.description
        slot_bytes = wire.SUMS_HEADER_BYTES + most_subtrees(MAX_SHARDS) * program.width * 4
        link.dial(
            {other: seat.endpoint for other, seat in handshake.seats.items()}, handshake.boot, slot_bytes
        )
        if settings.shares_memory:
            handshake.shared = SharedPages(rank, handshake.boot, slot_bytes)
        held: list[tuple[int, wire.Frame]] = []
        if isinstance(program, Cubic) and not settings.recheck:
            if handshake.shared:
                machine.rounds.express = PageLane(rank, handshake.shared, program)
            elif program.tier.name == "cpu" and settings.peers > 1 and libzmq_addresses():
                machine.rounds.express = lane = SocketLane(
                    rank, link, handshake, program, machine.auditor.record
                )
                held = lane.held
        link_kind = "shm" if settings.shares_memory else "zmq"
        handshake.facts = {"the number of peers": str(settings.peers), "--link": link_kind, **facts}
        _log.info("listening on %s, with %s", link.address, program.tier.description)
        Daemon(
            machine, program, link, handshake, desk, reporter, Chronicler(folder.path, machine), held
        ).run()


def _terminate_at_end_of_input() -> None:
    with open(0, "rb", buffering=0, closefd=False) as stream:
        stream.read()
    signal.raise_signal(signal.SIGTERM)
    # A user's data set may block for ever, and a launcher that has died cannot kill us.
    time.sleep(EXIT_WAIT_S)
    os._exit(1)


def _keep_freed_memory() -> None:
    """glibc would hand each round's buffers back to the kernel, and fault their pages in again."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 32 << 20)
        set_option(_M_TRIM_THRESHOLD, 256 << 20)


class Daemon:
    def __init__(
        self,
        machine: Lockstep,
        program: "Served",
        link: Link,
        handshake: Handshake,
        desk: Desk,
        reporter: Reporter,
        chronicler: Chronicler,
        held: list[tuple[int, wire.Frame]],
    ) -> None:
        """An express may leave frames in `held`, by rank."""
        self._machine, self._program, self._link = machine, program, link
        self._handshake, self._desk, self._reporter = handshake, desk, reporter
        self._context, self._shared, self._chronicler = machine.context, handshake.shared, chronicler
        self._context.flush, self._context.room, self._held = self._send, self._room, held
        self._tick_interval_s = min(_TICK_INTERVAL_S, machine.beacon_interval_s)
        self._tick_due_s = self._flush_due_s = 0.0
        self._running = True
        self._complaints: dict[int, str] = {}

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._terminate)
        # Numba leaves many objects behind. A collection that walked them would stall a round.
        gc.freeze()
        _keep_freed_memory()
        machine, context, desk, link = self._machine, self._context, self._desk, self._link
        rounds, clock, look_due_s = machine.rounds, time.monotonic, 0.0
        self._tick()
        desk.machine = machine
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
        self._chronicler.flush()
        machine.close(clock())
        if machine.evicted:
            raise MeshError(
                f"rank {context.rank} was evicted from its group. "
                "To join afresh, start it on an empty --state folder"
            )
        _log.info("stopping at step %d", machine.replica.step)

    def _terminate(self, _number: int, _frame: FrameType | None) -> None:
        """Stop after this step. A second Ctrl-C does not wait for it."""
        self._running = False
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def _work(self, now_s: float) -> bool:
        moved = self._machine.work(now_s)
        if self._context.messages:
            self._send()
        if self._chronicler.is_due:
            self._chronicler.follow()
        if self._held:
            must_tick = [self._receive(rank, frame, b"") for rank, frame in self._held]
            self._held.clear()
            if any(must_tick):
                self._tick()
        return moved

    def _look(self, wait_s: float) -> None:
        """Take what has arrived on any socket."""
        desk, link = self._desk, self._link
        desk.attended_s = time.monotonic()
        with desk.lock:
            called, control, ranks = link.ready(0.0 if desk.has_work else wait_s, True)
        must_tick = called or desk.has_work
        if must_tick:
            desk.serve(self._machine, self._program)
        for rank, frame in link.control_frames(control):
            must_tick |= self._receive(rank, frame, b"")
        for rank in ranks:
            for _ in range(_FRAMES_A_TURN):
                must_tick |= self._receive(rank, *link.receive(rank))
                if not link.has_frame(rank):
                    break
        if must_tick or self._context.news or time.monotonic() >= self._tick_due_s:
            self._tick()

    def _tick(self) -> None:
        machine, context, now_s = self._machine, self._context, time.monotonic()
        if now_s >= self._flush_due_s or machine.phase is not Phase.RUNNING:
            self._flush_due_s = now_s + _FLUSH_INTERVAL_S
            self._chronicler.flush()
        self._tick_due_s = now_s + self._tick_interval_s
        self._handshake.has_run = bool(machine.log.run)
        self._handshake.greet(now_s)
        machine.tick(now_s)
        self._reporter.observe(machine, now_s)
        self._send()
        for reply in context.replies:
            self._desk.reply(reply)
        for note in context.notes:
            self._chronicler.note(note)
        for level, lines in ((logging.INFO, context.events), (logging.WARNING, context.notes)):
            for line in lines:
                _log.log(level, "%s", line)
            lines.clear()
        context.replies.clear()
        if machine.pace.stopped or machine.evicted:
            self._running = False

    def _room(self, step: int, size: int) -> memoryview:
        if not self._shared or self._program.tier.name == "cuda":
            return self._program.tier.staging(size)
        # A message that is still queued may lie in this very slot.
        self._send()
        return self._shared.room(step, size)

    def _send(self) -> None:
        routes, send = self._handshake.routes, self._link.send
        for ranks, message in self._context.messages:
            if self._shared and type(message) is Sums:
                message = self._shared.deposit(message)
            if type(message) is Sums and len(message.payload) >= LARGE_FRAME_BYTES:
                frame: wire.Frame = wire.sums_header(message)
                payload = message.payload
            else:
                frame, payload = wire.encode(message), None
            for rank in ranks:
                if rank in routes:
                    with self._desk.lock:
                        send(routes[rank][type(message) is not Beacon], frame, payload)
        self._context.messages.clear()

    def _receive(self, rank: int, frame: wire.Frame, payload: wire.Frame) -> bool:
        """Take one frame from a rank. Return whether a tick must follow."""
        machine, handshake, now_s = self._machine, self._handshake, time.monotonic()
        try:
            message = wire.decode(frame, payload)
            if type(message) is Sums and handshake.seats[rank].holder:
                sums = self._shared.collect(rank, message) if message.is_shared and self._shared else message
                if sums:
                    machine.receive(rank, sums, now_s)
                return False
            if isinstance(message, Hello):
                if not message.facts:
                    machine.contacts.all[rank].loading_s = now_s
                if handshake.hear(rank, message, now_s):
                    machine.connect(rank)
            elif isinstance(message, Rebuff):
                handshake.rebuffed(rank, message.reason)
            elif handshake.seats[rank].holder and not isinstance(message, Request | Reply):
                machine.receive(rank, message, now_s)
        except WrongVersion as error:
            handshake.rebuffed(rank, str(error))
        except BadMessage as error:
            if self._complaints.get(rank) != str(error):
                _log.warning("dropped a frame from rank %d: %s", rank, error)
            self._complaints[rank] = str(error)
        return True
