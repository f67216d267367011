"""One peer, whose loop its caller drives. It touches nothing that belongs to the whole process."""

import logging
import os
import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from mesh import wire
from mesh.carrier import Carrier
from mesh.core import Lockstep, Settings, Status
from mesh.errors import LEFT_WORDS, BadValue, Evicted, MeshError, OutOfStep
from mesh.limits import MAX_SHARDS
from mesh.messages import Phase
from mesh.peers.fingerprint import FOUNDERS_KEY, arguments_part
from mesh.peers.net.addresses import is_dialable
from mesh.peers.net.directory import Directory
from mesh.peers.net.handshake import Handshake
from mesh.peers.net.keys import Keys
from mesh.peers.net.link import Link
from mesh.peers.net.shared_memory import SharedPages
from mesh.peers.net.transport import Transport
from mesh.peers.node.commands import Init, RequestContext
from mesh.peers.node.control_server import ControlServer
from mesh.peers.node.control_thread import ControlThread
from mesh.peers.node.joining import Place, Sponsor
from mesh.peers.node.loop import EventLoop
from mesh.peers.node.status import Reporter
from mesh.peers.store.folder import StateFolder
from mesh.peers.store.ledger import RunIdentity
from mesh.peers.store.loss_writer import LossLogWriter
from mesh.program import validator_of
from mesh.schema import plain
from mesh.tree import most_subtrees

if TYPE_CHECKING:
    from mesh.views.spec.workload import Workload

_log = logging.getLogger("mesh")
_BETWEEN_POLLS = "in its caller's code"


@dataclass(frozen=True)
class PeerOptions:
    settings: Settings
    #: Every rank's address. With `join`, the group gives these, the rank and the number of peers.
    endpoints: Sequence[str]
    state: Path
    bind: str | None = None
    keys: Path | None = None
    insecure: bool = False
    #: Where to serve Prometheus metrics.
    metrics: tuple[str, int] | None = None
    #: The folder that the job's paths start from.
    job_folder: str = ""
    #: For a script, how to run it again.
    script: dict[str, Any] | None = None
    #: A member of the group to join.
    join: str | None = None


class Peer:
    """Use it in a `with` block, from one thread. Between two polls, another thread keeps it heard."""

    def __init__(
        self,
        options: PeerOptions,
        load: Callable[[], "Workload"],
        on_rank: Callable[[int], None] = lambda _rank: None,
    ) -> None:
        """It binds and answers first, and only then calls `load`, which may take minutes.

        With `options.join`, it calls `on_rank` as soon as it has learnt its rank.
        """
        self._options, self._is_broken, load = options, False, cache(load)
        settings = replace(options.settings, clock_offset_s=time.time() - time.monotonic())
        address = settings.address or options.endpoints[settings.rank]
        with ExitStack() as stack:
            keys = Keys(options.keys) if options.keys else None
            self._link = link = Link(
                options.bind or address, keys, options.insecure, settings.timeout_s, settings.peers
            )
            stack.callback(link.close)
            self._folder = StateFolder(options.state)
            stack.callback(self._folder.close)
            self._place = place = Place(settings.rank, settings.peers, tuple(options.endpoints), False)
            open_carrier = cache(lambda: _open_carrier(load(), stack) if settings.uses_nccl else None)

            def ready_facts() -> dict[str, str]:
                """Whatever this peer cannot do is refused before the group sets a rank aside."""
                open_carrier()
                return self._facts(load())

            if options.join:
                sponsor = Sponsor(options.join, options.keys, max(settings.timeout_s, 5.0))
                self._place = place = sponsor.find_place(address, self._folder, ready_facts)
                on_rank(place.rank)
            self.rank = place.rank
            self._settings = replace(settings, rank=place.rank, peers=place.peers, address=address)
            self._handshake = Handshake(link, place.rank, Directory(place.rank, place.endpoints, address))
            self._reporter = Reporter(place.rank, len(place.endpoints), self._folder, self._handshake)
            self._server = server = ControlServer(link, self._handshake, self._reporter, options.state)
            stack.push(lambda _kind, error, _trace: server.close(str(error or "") or "it was told to stop"))
            if options.metrics:
                from mesh.peers.node.metrics import serve_metrics

                stack.callback(serve_metrics(*options.metrics, self._reporter.publish()))
            self._control_thread = ControlThread(lambda: server.serve(is_main=False), settings.timeout_s)
            stack.callback(self._control_thread.close)
            self.program = load()
            self._start(self.program, open_carrier(), stack)
            self._stack = stack.pop_all()

    @property
    def status(self) -> Status:
        """A recent one, which any thread may read."""
        return self._loop.status

    @property
    def leads(self) -> bool:
        """See `Lockstep.leads`."""
        return self._core.leads

    def init(self) -> None:
        """OP_INIT for a peer without partners, with the program's own length and shards."""
        self._core.acquire()
        try:
            Init().run(
                RequestContext(
                    self._core, self.program, self._handshake, os.urandom(16).hex(), time.monotonic()
                )
            )
        finally:
            self._core.release(_BETWEEN_POLLS)
        deadline_s = time.monotonic() + 2 * self._settings.timeout_s
        while not (status := self.poll(0)).run:
            if time.monotonic() > deadline_s:
                raise MeshError(f"the run could not begin: {'; '.join(status.troubles)}")

    def poll(self, seconds: float) -> Status:
        """Train and serve for about so long, and return a recent status."""
        if self._is_broken:
            raise MeshError("an exception has interrupted this peer's step; open it again to resume")
        self._is_broken = True
        self._core.acquire()
        try:
            self._loop.run(seconds)
        except OutOfStep as error:
            self._core.halt(str(error))
            raise
        finally:
            self._core.release(_BETWEEN_POLLS)
        self._is_broken = False
        return self._loop.status

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        """Checkpoint, unless an exception may have left the state half changed. Raises Evicted, if it was."""
        if kind or self._is_broken:
            if isinstance(error, OutOfStep):
                self._wait_for_partners_to_halt()
            self._control_thread.close()
            self._stack.__exit__(kind, error, trace)
            return
        with self._stack:
            core = self._core
            core.acquire()
            core.close(time.monotonic())
            self._loop.publish()
            self._loss_writer.flush()
            self._loss_writer.write_validations(self.status.run if self.status.training else 0)
            core.call("writing a checkpoint", self._folder.drain)
            if self.status.phase is Phase.EVICTED:
                raise Evicted(self.rank)
            if self.status.phase is Phase.LEFT:
                _log.warning("rank %d %s", self.rank, LEFT_WORDS)
                return
            _log.info("stopping at step %d", self.status.training.step if self.status.training else 0)

    def _wait_for_partners_to_halt(self) -> None:
        """The control thread tells them why. ZeroMQ would drop what they have not read once we hang up."""
        deadline_s = time.monotonic() + self._settings.timeout_s
        while time.monotonic() < deadline_s:
            if (status := self.status).phase is Phase.HALTED and status.is_over:
                return
            time.sleep(0.02)

    def _facts(self, program: "Workload") -> dict[str, str]:
        """All that a newcomer must have in common with the group. A peer without NCCL only slows it down."""
        facts = {"--link": "shm" if self._options.settings.shares_memory else "zmq"} | program.fingerprint
        facts |= arguments_part((self._options.script or {}).get("arguments", ()))
        if program.length is not None:
            facts["the run's length"] = str(program.length)
        return facts

    def _start(self, program: "Workload", carrier: Carrier | None, stack: ExitStack) -> None:
        # This brings Numba in, which is slow, so it comes only once the control thread answers.
        from mesh.peers.fused.factory import open_fused_steps

        settings, link, handshake, folder = self._settings, self._link, self._handshake, self._folder
        job, backend, lock = (
            self._options.script or plain(program.job),
            program.backend,
            self._control_thread.lock,
        )
        pairs = enumerate(zip(folder.listed, self._place.endpoints, strict=False))
        relisted = {rank: new for rank, (old, new) in pairs if new != old and is_dialable(new)}
        if (sponsor := self._place.sponsor) is not None and sponsor != self.rank:
            relisted[sponsor] = self._place.endpoints[sponsor]
        settings = replace(settings, has_moved=settings.has_moved or self.rank in relisted)
        identity = RunIdentity(self.rank, settings.peers, program.fingerprint, job, self._options.job_folder)
        folder.claim(identity, self._place.endpoints, self._place.is_new)
        slot_bytes = wire.GRADIENTS_HEADER_BYTES + most_subtrees(MAX_SHARDS) * program.width * 4
        if settings.shares_memory:
            handshake.shared = SharedPages(self.rank, handshake.boot, slot_bytes)
            stack.callback(handshake.shared.close)
        transport = Transport(link, handshake, backend.staging, is_on_host=backend.name == "cpu")
        fused = open_fused_steps(settings, program, link, handshake, transport)
        lock.acquire()
        self._core = core = Lockstep(
            settings, program, folder, transport, random.Random(), time.monotonic(), fused, lock, carrier
        )
        # What the operator has just changed goes before what the ranks said earlier.
        for rank in relisted.keys() & core.status(time.monotonic()).endpoints.keys() - {self.rank}:
            core.relocate(rank, relisted[rank])
        self._reporter.program = program
        self._loss_writer = LossLogWriter(folder.path, self.rank, validator_of(program))
        link.expect(slot_bytes)
        handshake.fingerprint = {FOUNDERS_KEY: str(settings.peers)} | self._facts(program)
        handshake.relocate = core.relocate
        _log.info("listening on %s, with %s", link.address, backend.description)
        self._loop = loop = EventLoop(
            core,
            link,
            handshake,
            transport,
            self._server,
            self._reporter,
            self._loss_writer,
            self._control_thread,
        )
        loop.publish()
        if (training := loop.status.training) and training.end is not None and training.step > training.end:
            raise BadValue(
                f"the stored run is already at step {training.step}, past this run's end at step "
                f"{training.end}"
            )
        if loop.status.training:
            self._loss_writer.note(
                loop.status.run, loop.status.training.step, "started from its state folder"
            )
        if loop.status.phase is Phase.LEFT:
            _log.warning("this folder's peer is no member any more; with --join, it enters the group anew")
        self._control_thread.act = loop.attend
        self._server.open(core, program)
        loop.tick()
        core.release(_BETWEEN_POLLS)


def _open_carrier(program: "Workload", stack: ExitStack) -> Carrier:
    from mesh.views.programs import open_carrier

    carrier = open_carrier(program)
    stack.callback(carrier.abort)
    return carrier
