"""Read a stored run: its job, its control log, its digests and its newest good checkpoint."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mesh.core import choose_start
from mesh.errors import BadValue, StorageError
from mesh.log import ControlLog
from mesh.peers.store import checkpoints
from mesh.peers.store.ledger import LEDGER_NAME, DigestRecord, Ledger, RunIdentity
from mesh.snapshot import Snapshot

_log = logging.getLogger("mesh")


@dataclass(frozen=True)
class History:
    folders: Sequence[Path]
    run_identity: RunIdentity
    log: ControlLog
    #: Every peer's digests of the latest run, by step.
    digests: Sequence[DigestRecord]
    #: Whether every folder's peer has left a group that went on.
    is_left_behind: bool = False

    def warn_if_left_behind(self) -> None:
        if self.is_left_behind:
            _log.warning(
                "this folder's peers have left their group, so it lacks all that the others did since, "
                "such as changes of the rate; a remaining member's --state folder has the whole run"
            )

    def starting_points(self) -> tuple[Snapshot | None, Snapshot | None]:
        """The newest base, and the newest state after it that one peer reached alone and none disputes."""
        return choose_start(filter(self._is_usable, self._checkpoints()), self.log)

    def digests_between(self, first: int | None, last: int | None) -> list[DigestRecord]:
        """After `first`, and up to `last`. Raises BadValue if there are none."""
        found = [
            r for r in self.digests if (first is None or r.step > first) and (last is None or r.step <= last)
        ]
        if not found:
            steps = sorted({record.step for record in self.digests})
            raise BadValue(f"the run recorded no digest in that range; its latest are of steps {steps[-8:]}")
        return found

    def checkpoint_at(self, step: int) -> Snapshot:
        """Raises BadValue if none is kept."""
        for snapshot in self._checkpoints(step):
            if self.log.supports(snapshot.tag, snapshot.step):
                return snapshot
        steps = sorted({its_step for _, its_step, _ in self._listing()})
        raise BadValue(f"the run has no good checkpoint of step {step}; its folder has those of {steps}")

    def _is_usable(self, snapshot: Snapshot) -> bool:
        is_disputed = any(m.step == snapshot.step and m.digest != snapshot.digest for m in self.digests)
        return snapshot.is_base or not (snapshot.sources or is_disputed)

    def _listing(self) -> list[tuple[int, int, Path]]:
        found = (item for folder in self.folders for item in checkpoints.listing(folder))
        return sorted((item for item in found if item[0] == self.log.run), reverse=True)

    def _checkpoints(self, step: int | None = None) -> Iterator[Snapshot]:
        for _, its_step, path in self._listing():
            try:
                if step in (None, its_step):
                    yield checkpoints.read(path)
            except checkpoints.Damaged as error:
                _log.warning("%s; using another", error)


def read_history(folders: Sequence[Path]) -> History | None:
    """Merge one group's state folders. None if no run has begun in them."""
    ledgers, identities, failures = [], {}, []
    for folder in folders:
        if not (folder / LEDGER_NAME).exists():
            continue
        try:
            with closing(Ledger(folder)) as ledger:
                log = ControlLog(ledger.entries())
                if (
                    (run_identity := ledger.run_identity())
                    and (hard_state := ledger.hard_state())
                    and log.run
                ):
                    identities[folder] = hard_state.identity
                    ledgers.append((folder, run_identity, log, ledger.digests(log.run)))
        except StorageError as error:
            failures.append(error)
    if not ledgers:
        if failures:
            raise failures[0]
        return None
    for failure in failures:
        _log.warning("skipping a peer's folder: %s", failure)
    # The longest log of a member holds every commit. An evicted peer's may hold a void one.
    retired = {folder for folder, who in identities.items() if any(i[2].has_retired(who) for i in ledgers)}
    _, run_identity, log, _ = max(ledgers, key=lambda item: (item[0] not in retired, len(item[2])))
    digests = {
        record for *_, digests in ledgers for record in digests if log.supports(record.tag, record.step)
    }
    ordered = sorted(digests, key=lambda record: (record.step, record.digest))
    is_left_behind = log.leavers.issuperset(identities.values())
    return History([folder for folder, *_ in ledgers], run_identity, log, ordered, is_left_behind)
