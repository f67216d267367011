"""A peer's control log, hard state and digests, in one SQLite file. docs/formats.md has the tables."""

import hashlib
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mesh.core import HardState
from mesh.errors import BadValue, StorageError
from mesh.limits import Rank, Step
from mesh.log import Entry
from mesh.wire import pack, unpack

T = TypeVar("T")

LEDGER_NAME = "ledger.sqlite"
LEDGER_VERSION = 3

_TABLES = (
    "CREATE TABLE records (name TEXT PRIMARY KEY, body BLOB NOT NULL)",
    "CREATE TABLE log (place INTEGER PRIMARY KEY, body BLOB NOT NULL)",
    "CREATE TABLE marks (run INTEGER, step INTEGER, body BLOB NOT NULL, PRIMARY KEY (run, step))",
    f"PRAGMA user_version = {LEDGER_VERSION}",
)
_CHECK_BYTES = 8


@dataclass(frozen=True)
class RunIdentity:
    """Whose folder this is, and for which job."""

    rank: Rank
    #: How many the group began with.
    peers: int
    facts: dict[str, str]
    #: The job as it was read, and the folder that its paths start from. None for the cubic.
    job: dict[str, Any] | None
    job_folder: str


@dataclass(frozen=True)
class Seal:
    """When the folder's lock file was made. No copy can have the same time, so it shows a restored backup."""

    changed_ns: int


@dataclass(frozen=True)
class Listing:
    """The ranks' addresses as the peer was last given them, to tell which its operator has changed since."""

    endpoints: tuple[str, ...]


@dataclass(frozen=True)
class DigestRecord:
    """The digest of a checkpoint, kept after the checkpoint is gone."""

    step: Step
    tag: int
    digest: bytes


_RECORD_NAMES: dict[type, str] = {HardState: "vows", RunIdentity: "charter", Seal: "seal", Listing: "listing"}


class Ledger:
    """Threads may share one."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / LEDGER_NAME
        self._lock = threading.Lock()
        try:
            self._database = sqlite3.connect(self._path, check_same_thread=False, isolation_level=None)
            self._database.execute("PRAGMA journal_mode = TRUNCATE")
            self._database.execute("PRAGMA synchronous = FULL")
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
        except sqlite3.Error as error:
            raise self._failure(error) from error
        if version > LEDGER_VERSION:
            raise StorageError(f"{self._path} has format {version}, from a newer lockstep-mesh; upgrade")
        if not version:
            with self._transaction() as database:
                for statement in _TABLES:
                    database.execute(statement)

    def close(self) -> None:
        self._database.close()

    def serialize(self) -> bytes:
        """The whole file as of one moment, even while its daemon writes."""
        with self._transaction() as database:
            return database.serialize()

    def run_identity(self) -> RunIdentity | None:
        return self._record(RunIdentity)

    def hard_state(self) -> HardState | None:
        return self._record(HardState)

    def seal(self) -> Seal | None:
        return self._record(Seal)

    def listing(self) -> Listing | None:
        return self._record(Listing)

    def entries(self) -> list[Entry]:
        return self._select(Entry, "log ORDER BY place")

    def digests(self, run: int) -> list[DigestRecord]:
        return self._select(DigestRecord, "marks WHERE run = ? ORDER BY step", run)

    def write(
        self,
        hard_state: HardState,
        kept: int,
        entries: Sequence[Entry],
        *records: RunIdentity | Seal | Listing,
    ) -> None:
        """Replace the hard state, and all entries but the first `kept`."""
        with self._transaction() as database:
            # Earlier versions' records are valid as they are, but their readers lack our new fields.
            database.execute(f"PRAGMA user_version = {LEDGER_VERSION}")
            for record in (hard_state, *records):
                name = _RECORD_NAMES[type(record)]
                database.execute("REPLACE INTO records VALUES (?, ?)", (name, _checked(record)))
            database.execute("DELETE FROM log WHERE place > ?", (kept,))
            database.executemany(
                "INSERT INTO log (body) VALUES (?)", [(_checked(entry),) for entry in entries]
            )

    def add_digests(self, run: int, digests: Sequence[DigestRecord]) -> None:
        with self._transaction() as database:
            database.executemany(
                "REPLACE INTO marks VALUES (?, ?, ?)", [(run, m.step, _checked(m)) for m in digests]
            )

    def drop_digests_after(self, run: int, step: int) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM marks WHERE run = ? AND step > ?", (run, step))

    def _record(self, kind: type[T]) -> T | None:
        return next(iter(self._select(kind, "records WHERE name = ?", _RECORD_NAMES[kind])), None)

    def _select(self, kind: type[T], source: str, *arguments: object) -> list[T]:
        with self._transaction() as database:
            rows = database.execute(f"SELECT CAST(body AS BLOB) FROM {source}", arguments).fetchall()
        try:
            return [_unchecked(kind, body or b"") for (body,) in rows]
        except BadValue as error:
            raise self._failure(error) from error

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._database:
                self._database.execute("BEGIN")
                yield self._database
        except sqlite3.Error as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> StorageError:
        if isinstance(error, sqlite3.OperationalError):
            return StorageError(f"cannot use {self._path}: {error}")
        return StorageError(
            f"{self._path} is damaged ({error}). "
            "Start this peer on an empty folder, and it copies the group's state"
        )


def _checked(record: object) -> bytes:
    body = pack(record)
    return hashlib.sha256(body).digest()[:_CHECK_BYTES] + body


def _unchecked(kind: type[T], stored: bytes) -> T:
    check, body = stored[:_CHECK_BYTES], stored[_CHECK_BYTES:]
    if hashlib.sha256(body).digest()[:_CHECK_BYTES] != check:
        raise BadValue("a record fails its checksum")
    return unpack(kind, body)
