"""A daemon's state folder, as its state machine's store. Checkpoints are written off the step's path."""

import logging
import os
import random
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mesh.core import HardState, new_identity
from mesh.errors import StorageError
from mesh.log import ControlLog, Entry
from mesh.peers.files import PARTIAL_SUFFIX, lock_folder, sync_folder
from mesh.peers.fingerprint import difference_from_stored, reader_advice
from mesh.peers.store import checkpoints
from mesh.peers.store.ledger import DigestRecord, Ledger, Listing, RunIdentity, Seal
from mesh.peers.store.spill import Spilled
from mesh.snapshot import Content, Snapshot

_log = logging.getLogger("mesh")
_RETRY_S = 1.0


class Membership(NamedTuple):
    rank: int
    peers: int
    #: The control log's.
    group: int
    has_left: bool


class StateFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        #: Why the latest checkpoint is not on disk, if it is not.
        self.trouble = ""
        self.saved_step: int | None = None
        self._lock = lock_folder(path, "daemon")
        for partial in path.glob(f"*.ckpt{PARTIAL_SUFFIX}"):
            partial.unlink()
        self._ledger = Ledger(path)
        sync_folder(path.absolute().parent)
        sync_folder(path)
        # By run, and whether it is a state past the base. A newer one replaces one that still waits, so a
        # slow disk builds no queue.
        self._waiting: dict[tuple[int, bool], Snapshot] = {}
        self._closing = False
        self._changed = threading.Condition()
        self._writing = threading.Lock()
        self._writer = threading.Thread(target=self._write_checkpoints, name="checkpoints", daemon=True)
        self._writer.start()

    @property
    def listed(self) -> tuple[str, ...]:
        """The addresses that its peer was last given, if it has a run."""
        listing = self._ledger.listing()
        return listing.endpoints if listing and self._ledger.entries() else ()

    def membership(self) -> Membership | None:
        """None without a run."""
        stored, hard_state = self._ledger.run_identity(), self._ledger.hard_state()
        if not (stored and hard_state and (log := ControlLog(self._ledger.entries())).run):
            return None
        return Membership(stored.rank, stored.peers, log.group, hard_state.identity in log.leavers)

    def claim(self, run_identity: RunIdentity, listed: Sequence[str] = (), is_newcomer: bool = False) -> None:
        """Refuse a folder that holds another job's or another rank's run. A newcomer starts as a spare."""
        stored, hard_state = self._ledger.run_identity(), self._ledger.hard_state()
        length = len(self._ledger.entries())
        sealed, seal = self._ledger.seal(), Seal(os.fstat(self._lock.fileno()).st_ctime_ns)
        if stored and hard_state and (hard_state.promises or length):
            if (stored.rank, stored.peers) != (run_identity.rank, run_identity.peers) and not is_newcomer:
                raise StorageError(
                    f"{self.path} belongs to rank {stored.rank} of {stored.peers} peers, "
                    f"not rank {run_identity.rank} of {run_identity.peers}"
                )
            if difference := difference_from_stored(run_identity.facts, stored.facts):
                raise StorageError(
                    f"{self.path} holds a run of another job: {difference} (in the stored run). "
                    "Undo that, or choose another folder; a job's model.weights can take the earlier weights"
                    + reader_advice(difference, stored.job)
                )
        if hard_state is None or is_newcomer:
            hard_state = HardState(new_identity(random.SystemRandom()), is_spare=is_newcomer)
        elif sealed not in (None, seal):
            _log.warning("%s is a copy, which may have forgotten promises; joining afresh", self.path)
            hard_state = replace(hard_state, identity=new_identity(random.SystemRandom()), promises=())
        records = run_identity, seal, Listing(tuple(listed))
        if (stored, sealed, self._ledger.listing()) != records or is_newcomer:
            self._ledger.write(hard_state, length, (), *records)

    def read(self) -> tuple[HardState, list[Entry]]:
        hard_state = self._ledger.hard_state()
        assert hard_state is not None, "claim comes first"
        return hard_state, self._ledger.entries()

    def write(self, hard_state: HardState, kept: int, entries: Sequence[Entry]) -> None:
        self._ledger.write(hard_state, kept, entries)

    def checkpoints(self, run: int) -> Iterator[Snapshot]:
        for its_run, _, path in checkpoints.listing(self.path):
            if its_run != run:
                continue
            try:
                yield checkpoints.read(path)
            except checkpoints.Damaged as error:
                _log.warning("%s; setting it aside as damaged.ckpt, and using an earlier state", error)
                with suppress(FileNotFoundError):
                    path.replace(self.path / "damaged.ckpt")

    def checkpoint(self, run: int, snapshot: Snapshot) -> None:
        with self._changed:
            if (own := self._waiting.get((run, True))) and own.step <= snapshot.step:
                del self._waiting[run, True]
            self._waiting[run, not snapshot.is_base] = snapshot
            self._changed.notify_all()

    def hold(self, size: int, pieces: Iterable[bytes | memoryview], may_wait: bool) -> Content:
        return Spilled(self.path, size, pieces, may_wait)

    def drain(self) -> None:
        """Wait until every checkpoint is written, or one has failed."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting or self.trouble)

    def discard_after(self, run: int, step: int) -> None:
        with self._writing, self._changed:
            self._waiting = {key: s for key, s in self._waiting.items() if key[0] != run or s.step <= step}
            try:
                for its_run, its_step, path in checkpoints.listing(self.path):
                    if its_run == run and its_step > step:
                        path.unlink()
                self._ledger.drop_digests_after(run, step)
                self._note_newest(run)
            except (OSError, StorageError) as error:
                _log.warning("cannot drop the checkpoints after step %d: %s", step, error)

    def close(self) -> None:
        """Wait for the last checkpoint. Raises StorageError if it could not be written."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._writer.join()
        self._ledger.close()
        self._lock.close()
        if self._waiting:
            raise StorageError(f"the last checkpoint was not saved: {self.trouble}")

    def _write_checkpoints(self) -> None:
        closing = False
        while not closing:
            with self._changed:
                if self.trouble:
                    self._changed.wait_for(lambda: self._closing, _RETRY_S)
                self._changed.wait_for(lambda: self._waiting or self._closing)
                closing, keys = self._closing, sorted(self._waiting)
            for key in keys:
                with self._writing:
                    if snapshot := self._waiting.get(key):
                        self._save(key, snapshot)
                with self._changed:
                    self._changed.notify_all()

    def _save(self, key: tuple[int, bool], snapshot: Snapshot) -> None:
        run = key[0]
        if not snapshot.wait_for_digest():
            self._stop_waiting(key, snapshot)
            return
        try:
            checkpoints.write(self.path, run, snapshot)
            checkpoints.prune(self.path)
            self._ledger.add_digests(run, [DigestRecord(snapshot.step, snapshot.tag, snapshot.digest)])
            self._note_newest(run)
        except (OSError, StorageError) as error:
            if not self.trouble:
                _log.warning("%s; training goes on, earlier checkpoints stay, and this one is retried", error)
            self.trouble = str(error)
            return
        if self.trouble:
            _log.warning("checkpoints are being written again")
        self.trouble = ""
        self._stop_waiting(key, snapshot)

    def _stop_waiting(self, key: tuple[int, bool], snapshot: Snapshot) -> None:
        with self._changed:
            if self._waiting.get(key) is snapshot:
                del self._waiting[key]

    def _note_newest(self, run: int) -> None:
        steps = (step for its_run, step, _ in checkpoints.listing(self.path) if its_run == run)
        self.saved_step = next(steps, None)
