"""A run's losses and faults, as CSV files. They are a record for people: no training ever reads them."""

import csv
import logging
import math
import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mesh.lockstep import Lockstep
from mesh.page import LOSS_RING
from mesh.peers.checkpoints import KEPT_EARLIER_RUNS
from mesh.peers.files import write_atomically
from mesh.peers.text import cell

_log = logging.getLogger("mesh")
_HEADERS = {"losses": b"step,loss,lr\n", "events": b"time,step,rank,event\n"}
# The first 2^16 steps of a run each get a row. After that, each doubling of its length gets 2^15.
_DENSE_BITS = 16


class Chronicle(NamedTuple):
    """Whole lines of both files, without the headers."""

    losses: Sequence[bytes]
    events: Sequence[bytes]

    @staticmethod
    def read(folders: Iterable[Path], run: int) -> "Chronicle":
        """Merge peers' files, since each lacks the steps that it was away for."""
        losses: dict[float, bytes] = {}
        events: set[bytes] = set()
        for folder in folders:
            losses |= {_step_of(line): line for line in _lines(folder, run, "losses")}
            events.update(line for line in _lines(folder, run, "events") if line.count(b",") >= 3)
        return Chronicle([losses[step] for step in sorted(losses) if step < math.inf], sorted(events))

    def write(self, folder: Path, run: int | None = None) -> None:
        for name, lines in self._asdict().items():
            write_atomically(_path(folder, run, name), _HEADERS[name], *lines)

    def faults(self) -> list[tuple[int, str]]:
        rows = csv.reader(line.decode(errors="replace") for line in self.events)
        return [(int(row[1]), row[3]) for row in rows if len(row) == 4 and row[1].isdecimal()]


class Chronicler:
    """Appends to a daemon's files. A disk that refuses costs only rows."""

    def __init__(self, folder: Path, machine: Lockstep) -> None:
        self._folder, self._machine = folder, machine
        self._era, self._step, self._has_failed = (0, 0), 0, False
        self._rows: list[bytes] = []
        if machine.replica.run:
            self.follow()
            self.note("started from its state folder")

    @property
    def is_due(self) -> bool:
        """Whether losses will soon leave the page's ring."""
        return self._machine.replica.step - self._step >= LOSS_RING // 2

    def follow(self) -> None:
        """Take the new losses from the page."""
        machine, replica = self._machine, self._machine.replica
        era, end = (replica.run, machine.auditor.alarm.epoch), replica.step
        if not replica.run or (era, end) == (self._era, self._step):
            return
        if replica.run != self._era[0]:
            self._prune()
        if era != self._era or end < self._step:
            # Steps that are taken again may come out differently: after a repair, or a later op.
            self._step, self._rows = min(end, machine.auditor.base.step), []
            with self._writing(), self._open("losses") as file:
                _cut(file, self._step)
        origin, initial = machine.log.init.step, replica.program.initial_rate
        first = max(self._step, end - LOSS_RING, origin)
        gap = 1 << max(0, (first - origin).bit_length() - _DENSE_BITS)
        losses, rate_at = replica.page.losses, machine.log.rate_at
        self._rows += (
            b"%d,%.9g,%.7g\n" % (step, losses[step % LOSS_RING], rate_at(step, initial)[0])
            for step in range(first + (origin - first) % gap, end, gap)
        )
        self._era, self._step = era, end

    def flush(self) -> None:
        self.follow()
        if self._rows:
            with self._writing(), self._open("losses") as file:
                file.writelines(self._rows)
            self._rows.clear()

    def note(self, event: str) -> None:
        machine, time = self._machine, datetime.now(UTC).isoformat(timespec="milliseconds")
        if machine.replica.run:
            quoted = cell(event).replace('"', '""')
            with self._writing(), self._open("events") as file:
                file.write(f'{time},{machine.replica.step},{machine.context.rank},"{quoted}"\n'.encode())

    def _open(self, name: str) -> BinaryIO:
        file = _path(self._folder, self._machine.replica.run, name).open("a+b")
        if not file.tell():
            file.write(_HEADERS[name])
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
        for name in _HEADERS:
            paths = sorted(
                self._folder.glob(f"run*-{name}.csv"), key=lambda path: (len(path.name), path.name)
            )
            with self._writing():
                for path in paths[: -1 - KEPT_EARLIER_RUNS]:
                    path.unlink()


def _path(folder: Path, run: int | None, name: str) -> Path:
    return folder / (f"{name}.csv" if run is None else f"run{run}-{name}.csv")


def _lines(folder: Path, run: int, name: str) -> list[bytes]:
    with suppress(FileNotFoundError), _path(folder, run, name).open("rb") as file:
        return [line for line in file.readlines()[1:] if line.endswith(b"\n")]
    return []


def _step_of(line: bytes) -> float:
    """Infinite for a line that a crash has torn."""
    try:
        step, loss, rate = line.split(b",")
        return int(step) if line.endswith(b"\n") and math.isfinite(float(loss) + float(rate)) else math.inf
    except ValueError:
        return math.inf


def _cut(file: BinaryIO, step: int) -> None:
    """Drop the rows from `step` on."""

    def step_after(offset: int) -> float:
        file.seek(offset)
        file.readline()
        return _step_of(file.readline())

    file.seek(bisect_left(range(file.seek(0, os.SEEK_END)), float(step), key=step_after))
    file.readline()
    file.truncate(file.tell())
