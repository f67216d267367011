"""A daemon's state folder, as its state machine's store. Checkpoints are written off the step's path."""

import logging
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from mesh.context import Vows
from mesh.errors import StorageError
from mesh.log import Entry
from mesh.peers import checkpoints
from mesh.peers.facts import difference_from_stored
from mesh.peers.files import PARTIAL_SUFFIX, lock_folder, sync_folder
from mesh.peers.ledger import Charter, Ledger, Mark
from mesh.replica import Snapshot

_log = logging.getLogger("mesh")
_RETRY_S = 1.0


def new_identity() -> int:
    return 1 + secrets.randbits(63)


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
        # A run's newer checkpoint replaces one that still waits, so a slow disk builds no queue.
        self._waiting: dict[int, Snapshot] = {}
        self._closing = False
        self._changed = threading.Condition()
        self._writing = threading.Lock()
        self._writer = threading.Thread(target=self._write_checkpoints, name="checkpoints", daemon=True)
        self._writer.start()

    def claim(self, charter: Charter) -> None:
        """Refuse a folder that holds another job's or another rank's run."""
        stored, vows = self._ledger.charter(), self._ledger.vows()
        if stored and vows and (vows.promises or self._ledger.entries()):
            if (stored.rank, stored.peers) != (charter.rank, charter.peers):
                raise StorageError(
                    f"{self.path} belongs to rank {stored.rank} of {stored.peers} peers, "
                    f"not rank {charter.rank} of {charter.peers}"
                )
            if difference := difference_from_stored(charter.facts, stored.facts):
                raise StorageError(
                    f"{self.path} holds a run of another job: {difference} (in the stored run). "
                    "Choose another folder; model.weights can start from the earlier weights"
                )
        if stored != charter:
            self._ledger.write(vows or Vows(new_identity()), (), charter)

    def read(self) -> tuple[Vows, list[Entry]]:
        vows = self._ledger.vows()
        assert vows is not None, "claim comes first"
        return vows, self._ledger.entries()

    def write(self, vows: Vows, entries: Sequence[Entry]) -> None:
        self._ledger.write(vows, entries)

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
            self._waiting[run] = snapshot
            self._changed.notify()

    def discard_after(self, run: int, step: int) -> None:
        with self._writing, self._changed:
            if run in self._waiting and self._waiting[run].step > step:
                del self._waiting[run]
            try:
                for its_run, its_step, path in checkpoints.listing(self.path):
                    if its_run == run and its_step > step:
                        path.unlink()
                self._ledger.drop_marks_after(run, step)
            except (OSError, StorageError) as error:
                _log.warning("cannot drop the checkpoints after step %d: %s", step, error)

    def close(self) -> None:
        """Wait for the last checkpoint. Raises StorageError if it could not be written."""
        with self._changed:
            self._closing = True
            self._changed.notify()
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
                closing, runs = self._closing, sorted(self._waiting)
            for run in runs:
                with self._writing:
                    if snapshot := self._waiting.get(run):
                        self._save(run, snapshot)

    def _save(self, run: int, snapshot: Snapshot) -> None:
        try:
            checkpoints.write(self.path, run, snapshot)
            checkpoints.prune(self.path)
            self._ledger.add_marks(run, [Mark(snapshot.step, snapshot.tag, snapshot.digest)])
        except (OSError, StorageError) as error:
            if not self.trouble:
                _log.warning("%s; training goes on, earlier checkpoints stay, and this one is retried", error)
            self.trouble = str(error)
            return
        if self.trouble:
            _log.warning("checkpoints are being written again")
        self.trouble, self.saved_step = "", snapshot.step
        with self._changed:
            if self._waiting.get(run) is snapshot:
                del self._waiting[run]
