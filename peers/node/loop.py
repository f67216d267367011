"""The event loop, which gives the core its sockets and the time, and carries out what comes back."""

import logging
import time

from mesh.core import Lockstep, Output, Status
from mesh.messages import Phase
from mesh.peers.net.handshake import Handshake
from mesh.peers.net.link import Link
from mesh.peers.net.transport import Transport
from mesh.peers.node.control_server import ControlServer
from mesh.peers.node.control_thread import ControlThread
from mesh.peers.node.status import Reporter
from mesh.peers.store.loss_writer import LossLogWriter

_log = logging.getLogger("mesh")
_LOOK_INTERVAL_S = 0.002
_TICK_INTERVAL_S = 0.05
_FLUSH_INTERVAL_S = 0.5
_DIAL_INTERVAL_S = 0.1
_FRAMES_A_TURN = 32
_CARRIER_POLL_S = 5e-5


class EventLoop:
    """For whoever holds the control thread's lock."""

    def __init__(
        self,
        core: Lockstep,
        link: Link,
        handshake: Handshake,
        transport: Transport,
        server: ControlServer,
        reporter: Reporter,
        loss_writer: LossLogWriter,
        control_thread: ControlThread,
    ) -> None:
        self._core, self._link, self._handshake, self._transport = core, link, handshake, transport
        self._server, self._reporter, self._loss_writer = server, reporter, loss_writer
        self._control_thread = control_thread
        self._tick_interval_s = min(_TICK_INTERVAL_S, core.tick_interval_s)
        self._look_due_s = self._tick_due_s = self._flush_due_s = self._dial_due_s = 0.0
        #: As of the latest tick. Any thread may read it.
        self.status: Status = core.status(time.monotonic())

    def run(self, seconds: float) -> None:
        """Take turns for so long, and at least one."""
        core, link, deliver, clock = self._core, self._link, self._transport.deliver, time.monotonic
        end_s = (now_s := clock()) + seconds
        while not self.status.has_stopped:
            if now_s >= self._look_due_s:
                self._look(0.0)
                now_s = clock()
                self._look_due_s = now_s + _LOOK_INTERVAL_S
            if not self._work(now_s):
                if core.awaits_carrier:
                    time.sleep(_CARRIER_POLL_S)
                # A small round is over before a sleeper would wake.
                elif (awaited := core.awaited) is None or (rank := link.spin(awaited, now_s)) is None:
                    self._idle(min(self._tick_interval_s, seconds))
                elif deliver(core, rank, *link.receive(rank)):
                    self.tick()
            if (now_s := clock()) >= end_s:
                break

    def tick(self) -> None:
        now_s = time.monotonic()
        self._tick_due_s = now_s + self._tick_interval_s
        self._handshake.greet(now_s)
        self._core.tick(now_s)
        self.publish()

    def attend(self) -> None:
        """For the control thread, while the main one is inside a long call. Gradients stay in their queue."""
        for rank, frame in self._link.control_frames():
            self._transport.deliver(self._core, rank, frame)
        self._server.serve(is_main=False)
        now_s = time.monotonic()
        self._handshake.greet(now_s)
        self._core.attend(now_s)
        self.publish()

    def publish(self) -> None:
        """Take the core's status, and carry out its output."""
        now_s = time.monotonic()
        self.status = self._core.status(now_s)
        self._follow_members(now_s)
        self._reporter.observe(self.status, now_s)
        if output := self._core.drain():
            self._carry_out(output)
        if now_s >= self._flush_due_s or self.status.phase is not Phase.RUNNING:
            self._flush_due_s = now_s + _FLUSH_INTERVAL_S
            self._loss_writer.flush()
            if self.status.training:
                self._loss_writer.write_validations(self.status.run)

    def _follow_members(self, now_s: float) -> None:
        handshake, directory, status = self._handshake, self._handshake.directory, self.status
        handshake.has_run, handshake.group = bool(status.run), status.group
        known = status.members, status.endpoints, status.is_admitted
        if (
            known != (directory.members, directory.announced, directory.is_admitted)
            or now_s >= self._dial_due_s
        ):
            directory.members, directory.announced, directory.is_admitted = known
            self._dial_due_s = now_s + _DIAL_INTERVAL_S
            handshake.redial(now_s)

    def _work(self, now_s: float) -> bool:
        core, held = self._core, self._transport.held
        moved = core.work(now_s)
        if output := core.drain():
            self._carry_out(output)
        if held:
            needs_tick = [self._transport.deliver(core, rank, frame) for rank, frame in held]
            held.clear()
            if any(needs_tick):
                self.tick()
        return moved

    def _idle(self, wait_s: float) -> None:
        if self._core.awaited is None:
            self.tick()
        if not self._work(time.monotonic()):
            self._look(wait_s)

    def _look(self, wait_s: float) -> None:
        """Take what has arrived on any socket."""
        core, server, link, deliver = self._core, self._server, self._link, self._transport.deliver
        if self._control_thread.failure:
            raise self._control_thread.failure
        self._control_thread.attended_s = now_s = time.monotonic()
        takes_calls = server.takes_calls(now_s)
        if server.has_work or not takes_calls:
            wait_s = min(wait_s, _LOOK_INTERVAL_S)
        called, control, data = link.ready(wait_s, takes_calls)
        if control:
            for rank, frame in link.control_frames(control):
                deliver(core, rank, frame)
            self.tick()
        needs_tick = (called or server.has_work) and server.serve(is_main=True)
        for rank in data:
            for _ in range(_FRAMES_A_TURN):
                if not link.has_frame(rank):
                    break
                needs_tick |= deliver(core, rank, *link.receive(rank))
        if needs_tick or core.has_news or time.monotonic() >= self._tick_due_s:
            self.tick()

    def _carry_out(self, output: Output) -> None:
        for losses in output.losses:
            self._loss_writer.add(losses)
        if output.replies:
            # A client that is told of a pause may read the losses at once.
            self._loss_writer.flush()
        for reply in output.replies:
            self._server.reply(reply)
        for event in output.events:
            _log.info("%s", event)
        for warning in output.warnings:
            self._loss_writer.note(output.run, output.step, warning)
            _log.warning("%s", warning)
