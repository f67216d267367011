"""The folder of `mesh run --out`, from which a run resumes on any number of peers.

Each start gets a new generation of state folders, state/generation-N/RANK, seeded from the one before. The
old one is removed only once the new daemons have accepted theirs, so a refused start changes nothing.
A generation gets its name only when it is whole, and loses it before it is removed.
"""

import random
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from mesh.core import HardState, new_identity
from mesh.errors import BadValue, StorageError
from mesh.log import ControlLog
from mesh.peers.files import lock_folder, sync_folder, write_atomically
from mesh.peers.store import checkpoints, initial
from mesh.peers.store.history import History, read_history
from mesh.peers.store.ledger import LEDGER_NAME, Ledger
from mesh.peers.store.loss_log import LossLog
from mesh.snapshot import StepRange, hull

_RESULTS = ("weights.safetensors", "view.bin", "model.json", "losses.csv", "events.csv")
_JOB_AS_RUN = "job-as-run.toml"
# Folders of this name get removed, so it must be none that a user would choose.
_PREFIX = "generation-"


def state_folders(out: Path) -> list[Path]:
    """Those of the newest generation that holds the run. A later one may be half removed."""
    found = [
        sorted(filter(Path.is_dir, path.iterdir()))
        for _, path in sorted(_generations(out).items(), reverse=True)
    ]
    with_ledger = [folders for folders in found if any((f / LEDGER_NAME).exists() for f in folders)]
    with_state = [folders for folders in with_ledger if any(map(checkpoints.listing, folders))]
    return next(iter(with_state + with_ledger), [])


def history_in(folder: Path) -> History:
    """The run in a `mesh run --out` folder, or in one peer's state folder."""
    history = read_history([folder] if (folder / LEDGER_NAME).exists() else state_folders(folder))
    if history is None:
        raise BadValue(f"{folder} holds no run: give the --out of `mesh run`, or the --state of `mesh peer`")
    return history


class OutDir:
    def __init__(self, path: Path, patience_s: float = 0.0) -> None:
        """With `patience_s`, it waits so long for an earlier launcher, and for each of that one's peers."""
        self.path = path
        self._lock = lock_folder(path, "`mesh run`", patience_s)
        for lock in path.glob(f"state/{_PREFIX}[0-9]*/*/lock") if patience_s else ():
            lock_folder(lock.parent, "daemon", patience_s).close()
        self._earlier = _generations(path)
        self.history = read_history(state_folders(path))
        precious = [*(path / name for name in _RESULTS), *path.glob(f"state/{_PREFIX}[0-9]*/*/*.ckpt")]
        if self.history is None and (taken := next(filter(Path.exists, precious), None)):
            raise BadValue(f"{taken} is not from a run that can be resumed; choose another --out")
        self._number = max(self._earlier, default=0) + 1
        self._generation = path / "state" / f"{_PREFIX}{self._number}"
        self._accepted = False

    def state(self, rank: int) -> Path:
        return self._generation / str(rank)

    def seed(self, peers: int, steps: int | None, shards: int | None, keeps_end: bool = True) -> int:
        """Give each new peer the stored run, to end after `steps`. Return the step that they start at.

        Without `steps`, it `keeps_end`, or else ends where the loaded program says.
        """
        history = self.history
        assert history is not None
        history.warn_if_left_behind()
        init = history.log.init
        if shards not in (None, init.shards):
            raise BadValue(f"{self.path} holds a run of {init.shards} shards, which are part of its result")
        end = init.step + steps if steps is not None else init.end if keeps_end else None
        base, own = history.starting_points()
        start = max([init.step, *(snapshot.step for snapshot in (base, own) if snapshot)])
        if end is not None and start > end:
            raise BadValue(f"{self.path} is already at step {start}; raise --steps, or choose another --out")
        # Only rank 0 gets an unaudited state, and the others check it. A lone peer's run never had an audit.
        if own and history.run_identity.peers == 1 and peers > 1:
            stretch = StepRange(base.step if base else init.step, own.step)
            own = replace(own, is_base=True, unaudited=hull(own.unaudited, stretch))
        digests = [record for record in history.digests if record.step <= start]
        roster = tuple(new_identity(random.SystemRandom()) for _ in range(peers))
        changes = [entry for entry in history.log.entries[history.log.run :] if entry.op.changes_bits]
        log = ControlLog(
            replace(entry, roster=roster) for entry in (replace(init, end=end, paused=False), *changes)
        )
        draft = self._generation.with_name(f"{_PREFIX}draft")
        loss_log = LossLog.read(history.folders, history.log.run)
        shutil.rmtree(draft, ignore_errors=True)
        try:
            for rank in range(peers):
                folder = draft / str(rank)
                folder.mkdir(parents=True)
                with closing(Ledger(folder)) as ledger:
                    run_identity = replace(history.run_identity, rank=rank, peers=peers)
                    ledger.write(HardState(roster[rank]), 0, log.entries, run_identity)
                    ledger.add_digests(log.run, [replace(record, tag=log.tag) for record in digests])
                loss_log.write(folder, log.run)
                if first := initial.find(history.folders):
                    write_atomically(folder / first.name, first.read_bytes())
                for snapshot in (own, base):
                    if snapshot and (snapshot.is_base or rank == 0):
                        checkpoints.write(folder, log.run, replace(snapshot, tag=log.tag))
            sync_folder(draft)
            draft.rename(self._generation)
            sync_folder(draft.parent)
        except (OSError, StorageError):
            shutil.rmtree(draft, ignore_errors=True)
            raise
        return start

    def accept(self) -> None:
        """The new daemons are up, so their folders now hold the run."""
        self._accepted = True
        if self.history:
            self._keep_earlier_runs(self.history)
        for generation in self._earlier.values():
            _remove(generation)

    def record_job(self, text: bytes, is_overridden: bool) -> None:
        """For people, if the job's own file does not say what ran. The ledger has it in any case."""
        if is_overridden or (text and (self.path / _JOB_AS_RUN).exists()):
            write_atomically(self.path / _JOB_AS_RUN, text)

    def steps_done(self) -> int:
        """As far as this start's checkpoints go."""
        history = read_history(state_folders(self.path)) if self._accepted else None
        return history.digests[-1].step - history.log.init.step if history and history.digests else 0

    def close(self, publish: bool) -> None:
        """With `publish`, the peers' records of losses and faults are merged at the top of the folder."""
        with self._lock:
            if not self._accepted:
                _remove(self._generation)
            elif publish and (history := read_history(state_folders(self.path))):
                LossLog.read(history.folders, history.log.run).write(self.path)

    def _keep_earlier_runs(self, history: History) -> None:
        """Runs that an OP_INIT ended keep their last checkpoint."""
        for run, _, path in checkpoints.listing(history.folders[0]):
            if run != history.log.run:
                path.replace(self.path / "state" / f"earlier{self._number - 1}-{path.name}")


def _remove(generation: Path) -> None:
    if generation.exists():
        shutil.rmtree(doomed := generation.with_name(f"{_PREFIX}removed"), ignore_errors=True)
        generation.rename(doomed)
        sync_folder(doomed.parent)
        shutil.rmtree(doomed, ignore_errors=True)


def _generations(out: Path) -> dict[int, Path]:
    found = ((path.name.removeprefix(_PREFIX), path) for path in out.glob(f"state/{_PREFIX}*"))
    return {int(number): path for number, path in found if number.isdecimal()}
