"""Read a stored run: its job, its control log, its digests and its newest good checkpoint."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mesh.errors import StorageError
from mesh.log import ControlLog
from mesh.peers.store import checkpoints
from mesh.peers.store.ledger import LEDGER_NAME, Charter, Ledger, Mark
from mesh.snapshot import Snapshot
from mesh.state.checkpoints import choose

_log = logging.getLogger("mesh")


@dataclass(frozen=True)
class History:
    folders: Sequence[Path]
    charter: Charter
    log: ControlLog
    #: Every peer's digests of the latest run, by step.
    marks: Sequence[Mark]

    def starting_points(self) -> tuple[Snapshot | None, Snapshot | None]:
        """The newest base, and the newest state after it that one peer reached alone and none disputes."""
        return choose(filter(self._is_usable, self._checkpoints()), self.log)

    def _is_usable(self, snapshot: Snapshot) -> bool:
        is_disputed = any(m.step == snapshot.step and m.digest != snapshot.digest for m in self.marks)
        return snapshot.is_base or not (snapshot.sources or is_disputed)

    def _checkpoints(self) -> Iterator[Snapshot]:
        found = (item for folder in self.folders for item in checkpoints.listing(folder))
        for run, _, path in sorted(found, reverse=True):
            try:
                if run == self.log.run:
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
                if (charter := ledger.charter()) and (vows := ledger.vows()) and log.run:
                    identities[folder] = vows.identity
                    ledgers.append((folder, charter, log, ledger.marks(log.run)))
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
    _, charter, log, _ = max(ledgers, key=lambda item: (item[0] not in retired, len(item[2])))
    marks = {mark for *_, marks in ledgers for mark in marks if log.supports(mark.tag, mark.step)}
    ordered = sorted(marks, key=lambda mark: (mark.step, mark.digest))
    return History([folder for folder, *_ in ledgers], charter, log, ordered)
