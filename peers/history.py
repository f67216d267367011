"""Read a stored run: its job, its control log, its digests and its newest good checkpoint."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mesh.errors import StorageError
from mesh.log import ControlLog
from mesh.peers import checkpoints
from mesh.peers.ledger import LEDGER_NAME, Charter, Ledger, Mark
from mesh.replica import Snapshot

_log = logging.getLogger("mesh")


@dataclass(frozen=True)
class History:
    folders: Sequence[Path]
    charter: Charter
    log: ControlLog
    #: Every peer's digests of the latest run, by step.
    marks: Sequence[Mark]

    def newest_checkpoint(self, by_step: int) -> Snapshot | None:
        found = sorted(
            (item for folder in self.folders for item in checkpoints.listing(folder)), reverse=True
        )
        for run, step, path in found:
            if run != self.log.run or step > by_step:
                continue
            try:
                snapshot = checkpoints.read(path)
            except checkpoints.Damaged as error:
                _log.warning("%s; using another", error)
                continue
            if self.log.supports(snapshot.tag, snapshot.step):
                return snapshot
        return None


def read_history(folders: Sequence[Path]) -> History | None:
    """Merge one group's state folders. None if no run has begun in them."""
    ledgers, failures = [], []
    for folder in folders:
        if not (folder / LEDGER_NAME).exists():
            continue
        try:
            with closing(Ledger(folder)) as ledger:
                log = ControlLog(ledger.entries())
                if (charter := ledger.charter()) and log.run:
                    ledgers.append((folder, charter, log, ledger.marks(log.run)))
        except StorageError as error:
            failures.append(error)
    if not ledgers:
        if failures:
            raise failures[0]
        return None
    for failure in failures:
        _log.warning("skipping a peer's folder: %s", failure)
    # Every entry in any log is committed, so the longest log holds them all.
    _, charter, log, _ = max(ledgers, key=lambda item: len(item[2]))
    marks = {mark for *_, marks in ledgers for mark in marks if log.supports(mark.tag, mark.step)}
    ordered = sorted(marks, key=lambda mark: (mark.step, mark.digest))
    return History([folder for folder, *_ in ledgers], charter, log, ordered)
