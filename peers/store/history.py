"""Read a stored run: its job, its control log, its digests and its newest good checkpoint."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mesh.core import choose_start
from mesh.errors import StorageError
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

    def starting_points(self) -> tuple[Snapshot | None, Snapshot | None]:
        """The newest base, and the newest state after it that one peer reached alone and none disputes."""
        return choose_start(filter(self._is_usable, self._checkpoints()), self.log)

    def _is_usable(self, snapshot: Snapshot) -> bool:
        is_disputed = any(m.step == snapshot.step and m.digest != snapshot.digest for m in self.digests)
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
    return History([folder for folder, *_ in ledgers], run_identity, log, ordered)
