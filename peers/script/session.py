"""Run a script's peer: alone in its own process, or as one of a group."""

import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from mesh.core import Settings
from mesh.errors import BadValue, MeshError
from mesh.messages import Phase
from mesh.peers import logs
from mesh.peers.launch.replay import write_kept, write_model
from mesh.peers.launch.script import OWN_OUT, PeerOrders, Script
from mesh.peers.net.addresses import split_host_port
from mesh.peers.node.daemon import is_working
from mesh.peers.node.embedded import train
from mesh.peers.node.heap import tune_for_training
from mesh.peers.node.peer import Peer, PeerOptions
from mesh.peers.script.initial import settle_initial
from mesh.peers.script.place import Place
from mesh.peers.script.tasks import NEVER_S, TaskGroup
from mesh.peers.store.history import read_history
from mesh.peers.store.outdir import OutDir
from mesh.peers.tether import Tether
from mesh.schema import plain
from mesh.views.pytorch.loop.program import LoopProgram
from mesh.views.spec.fingerprint import SCRIPT_FILE

_log = logging.getLogger("mesh")
_STOPPED = "the run was stopped before its end"


def running_script() -> Script:
    """A notebook's or a test runner's main file is not the user's."""
    main = sys.modules["__main__"]
    if (
        not (file := getattr(main, "__file__", None))
        or "site-packages" in Path(file).parts
        or not Path(file).is_file()
    ):
        return Script("")
    return Script(
        str(Path(file).absolute()), tuple(sys.argv[1:]), main.__spec__.name if main.__spec__ else ""
    )


class Session:
    def __init__(self, place: Place, program: LoopProgram, script: Script, out: Path | None) -> None:
        self._place, self._program, self._script, self._out = place, program, script, out
        self._peer: Peer | None = None
        self._signal = 0
        #: Whether it has itself ended the loop early, and says why.
        self.has_given_up = False
        # The latest step that began, and the furthest that has ended as more than a void one; each with
        # its run.
        self._begun = self._done = 0, 0
        self._voided = 0
        if (orders := place.orders.peer) and orders.scratch:
            if out and not orders.out:
                raise BadValue(f"{OWN_OUT}{out}")
            self._out = Path(orders.out) if orders.out else None
        if self._out:
            program.on_keep = partial(write_kept, program, self._out)

    @property
    def has_left(self) -> bool:
        return self._peer is not None and self._peer.status.phase is Phase.LEFT

    def begin_step(self, number: int) -> Callable[[], bool]:
        """Return what tells, during that step, whether this peer leads. It never does in a replay."""
        peer, program = self._peer, self._program
        assert peer
        if self._voided == program.voided:
            self._done = max(self._done, self._begun)
        self._begun, self._voided = (peer.status.run, number), program.voided
        is_new = self._begun > self._done
        return lambda: is_new and peer.leads

    def drive(self) -> None:
        """Return once the run has finished. If it is stopped before, the rest of the script must not run."""
        try:
            if self._place.tasks:
                self._as_task(self._place.tasks)
            else:
                self._as_peer()
        except (SystemExit, MeshError):
            self.has_given_up = True
            raise

    def _as_peer(self) -> None:
        with self._signals_caught():
            orders = self._place.orders.peer
            has_finished = self._in_group(orders) if orders else self._alone()
        if has_finished:
            return
        if self._signal == signal.SIGINT and not orders:
            raise KeyboardInterrupt
        raise SystemExit(0 if orders or self.has_left else f"{_STOPPED}{self._how_to_resume()}")

    def _how_to_resume(self) -> str:
        return f"; the same command resumes it from {self._out}" if self._out else ""

    def _alone(self) -> bool:
        with ExitStack() as stack:
            # Short, because a socket's path is limited to about 100 bytes.
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="mesh-", dir="/tmp"))
            out = OutDir(self._out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mesh-"))))
            stack.callback(out.close, publish=self._out is not None)
            if out.history:
                out.seed(1, None, self._program.default_shards, keeps_end=False)
            settings = Settings(0, 1) if self._out else Settings(0, 1, checkpoint_s=NEVER_S)
            with self._open(
                PeerOptions(settings, [f"ipc://{scratch}/0"], out.state(0), **self._origin())
            ) as peer:
                out.accept()
                _log.info("watch with: mesh monitor ipc://%s/0", scratch)
                if not out.history:
                    peer.init()
                has_finished = train(peer, self._is_wanted)
            if has_finished and self._out:
                write_model(self._program, self._out)
        return has_finished

    def _in_group(self, orders: PeerOrders) -> bool:
        keys, metrics = (
            orders.keys and Path(orders.keys),
            orders.metrics and split_host_port(orders.metrics, "--metrics"),
        )
        place = orders.settings, orders.endpoints, Path(orders.state), orders.bind
        options = PeerOptions(
            *place, keys or None, orders.insecure, metrics or None, join=orders.join, **self._origin()
        )
        tether = Tether()
        if orders.scratch:
            tether.start()
        with self._open(options) as peer:
            self._place.rank = peer.rank
            tether.is_working = lambda: is_working(peer.status)
            tune_for_training()
            # A launcher takes the results from a peer that is still there.
            has_finished = train(peer, self._is_wanted, lingers=bool(orders.scratch))
            self._place.leader = peer.leads
        tether.cut()
        if has_finished and self._out and self._place.leader and not orders.scratch:
            write_model(self._program, self._out)
        return has_finished

    def _as_task(self, tasks: TaskGroup) -> None:
        """A signal ends the waits before the loop as it would without us, since no step is under way."""

        def is_wanted() -> bool:
            return self._is_wanted() and not run.failure

        with tasks.run(self._out, self._program.default_shards) as run, self._signals_caught():
            try:
                with self._open(replace(run.options, **self._origin()), is_wanted) as peer:
                    run.begin()
                    tune_for_training()
                    has_finished = train(peer, is_wanted)
            except SystemExit:
                # From the wait for the initial state.
                has_finished = False
            if self.has_left:
                run.note_left()
                raise SystemExit(0)
            if not has_finished:
                cause = (
                    f"task {self._place.rank} got {signal.Signals(self._signal).name}" if self._signal else ""
                )
                raise MeshError(cause or run.failure or f"{_STOPPED}{self._how_to_resume()}")
            if self._out and self._place.leader:
                write_model(self._program, self._out)

    def _origin(self) -> dict[str, Any]:
        return {"job_folder": os.getcwd(), "script": plain(self._script)}

    def _open(self, options: PeerOptions, is_wanted: Callable[[], bool] | None = None) -> Peer:
        def load() -> LoopProgram:
            self._warn_of_edits(options.state)
            settle_initial(self._program, options, is_wanted or self._is_wanted)
            return self._program

        self._program.may_defer = options.settings.peers == 1
        self._peer = Peer(options, load, logs.name_rank)
        if (status := self._peer.status).phase is Phase.FINISHED and status.training and not self._place.rank:
            _log.warning(
                "the stored run has already ended, at step %d, so the loop takes no step",
                status.training.step,
            )
        return self._peer

    def _warn_of_edits(self, folder: Path) -> None:
        """A script that has crashed must be mended before it can resume, so an edit is no cause to refuse."""
        if self._place.rank or (history := read_history([folder])) is None:
            return
        stored, ours = history.run_identity, self._program.fingerprint
        files = [
            key
            for key in ours
            if key.startswith(SCRIPT_FILE) and stored.facts.get(key, ours[key]) != ours[key]
        ]
        edits = [f"{key} has changed" for key in files]
        if (earlier := (stored.job or {}).get("arguments", [])) != list(self._script.arguments):
            edits.append(f"the script's arguments were {earlier}")
        if edits:
            _log.warning(
                "%s; if a step now does something else, `mesh verify` will not confirm the run",
                ", and ".join(edits),
            )

    def _is_wanted(self) -> bool:
        return not self._signal

    @contextmanager
    def _signals_caught(self) -> Iterator[None]:
        """The first one stops the peer after its step, with a checkpoint. A second Ctrl-C does not wait."""

        def note(number: int, _frame: FrameType | None) -> None:
            self._signal = number
            signal.signal(signal.SIGINT, signal.default_int_handler)

        with ExitStack() as stack:
            for number in (
                (signal.SIGTERM, signal.SIGINT)
                if threading.current_thread() is threading.main_thread()
                else ()
            ):
                if (usual := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, usual)
                    signal.signal(number, note)
            yield
