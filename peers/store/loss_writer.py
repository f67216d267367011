"""Append a peer's losses, validations and faults to its loss log."""

import logging
import os
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from mesh.core import Losses
from mesh.errors import StorageError
from mesh.peers.files import write_atomically
from mesh.peers.store.checkpoints import KEPT_EARLIER_RUNS
from mesh.peers.store.loss_log import HEADERS, VALIDATION, path_of, step_of
from mesh.peers.text import cell
from mesh.program import Validating, Validation

_log = logging.getLogger("mesh")
# The first 2^16 steps of a run each get a row. After that, each doubling of its length gets 2^15.
_DENSE_BITS = 16


class LossLogWriter:
    """A disk that refuses costs only rows."""

    def __init__(self, folder: Path, rank: int, validator: Validating | None = None) -> None:
        self._folder, self._rank, self._validator = folder, rank, validator
        self._validations: Sequence[Validation] = ()
        self._run, self._has_failed = 0, False
        self._rows: list[bytes] = []

    def add(self, losses: Losses) -> None:
        if losses.void_from is not None:
            self.flush()
            if losses.run != self._run:
                self._run = losses.run
                self._prune()
            with self._writing(), self._open(self._run, "losses") as file:
                _cut(file, losses.void_from)
        ring, size = losses.ring, len(losses.ring)
        for steps, rate in losses.stretches:
            gap = 1 << max(0, (steps.start - losses.origin).bit_length() - _DENSE_BITS)
            row = b"%%d,%%.9g,%.7g\n" % rate
            kept = steps[(losses.origin - steps.start) % gap :: gap]
            self._rows += [row % (step, ring[step % size]) for step in kept]

    def flush(self) -> None:
        if self._rows:
            with self._writing(), self._open(self._run, "losses") as file:
                file.writelines(self._rows)
            self._rows.clear()

    def write_validations(self, run: int) -> None:
        """The whole file, since a state that comes in brings its own history."""
        if self._validator and run and (history := self._validator.history) is not self._validations:
            names = dict.fromkeys(["step", "loss", self._validator.metric])
            lines = [",".join(map(str, list(row)[: len(names)])) + "\n" for row in (names, *history)]
            with self._writing(), suppress(StorageError):
                write_atomically(path_of(self._folder, run, VALIDATION), "".join(lines).encode())
            self._validations = history

    def note(self, run: int, step: int, event: str) -> None:
        if run:
            time = datetime.now(UTC).isoformat(timespec="milliseconds")
            quoted = cell(event).replace('"', '""')
            with self._writing(), self._open(run, "events") as file:
                file.write(f'{time},{step},{self._rank},"{quoted}"\n'.encode())

    def _open(self, run: int, name: str) -> BinaryIO:
        file = path_of(self._folder, run, name).open("a+b")
        if not file.tell():
            file.write(HEADERS[name])
        return file

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_failed:
                _log.warning("the loss history in %s will have gaps: %s", self._folder, error.strerror)
            self._has_failed = True

    def _prune(self) -> None:
        for name in (*HEADERS, VALIDATION):
            paths = sorted(
                self._folder.glob(f"run*-{name}.csv"), key=lambda path: (len(path.name), path.name)
            )
            with self._writing():
                for path in paths[: -1 - KEPT_EARLIER_RUNS]:
                    path.unlink()


def _cut(file: BinaryIO, step: int) -> None:
    """Drop the rows from `step` on."""

    def step_after(offset: int) -> float:
        file.seek(offset)
        file.readline()
        return step_of(file.readline())

    file.seek(bisect_left(range(file.seek(0, os.SEEK_END)), float(step), key=step_after))
    file.readline()
    file.truncate(file.tell())
