"""Append a daemon's losses and faults to its loss log."""

import logging
import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from mesh.core.lockstep import Lockstep
from mesh.page import LOSS_RING
from mesh.peers.store.checkpoints import KEPT_EARLIER_RUNS
from mesh.peers.store.loss_log import HEADERS, path_of, step_of
from mesh.peers.text import cell

_log = logging.getLogger("mesh")
# The first 2^16 steps of a run each get a row. After that, each doubling of its length gets 2^15.
_DENSE_BITS = 16


class LossLogWriter:
    """A disk that refuses costs only rows."""

    def __init__(self, folder: Path, machine: Lockstep) -> None:
        self._folder, self._machine = folder, machine
        self._era, self._step, self._has_failed = (0, 0), 0, False
        self._rows: list[bytes] = []
        if machine.replica.run:
            self.follow()
            self.note("started from its state folder")

    @property
    def is_due(self) -> bool:
        """Whether losses will soon leave the page's ring, or the state has been replaced."""
        replica = self._machine.replica
        return replica.step - self._step >= LOSS_RING // 2 or replica.jumps != self._era[1]

    def follow(self) -> None:
        """Take the new losses from the page."""
        replica = self._machine.replica
        era, end = (replica.run, replica.jumps), replica.step
        if not replica.run or (era, end) == (self._era, self._step):
            return
        if replica.run != self._era[0]:
            self._prune()
            self._step, self._rows = replica.landed, []
        if era != self._era:
            # Steps that are taken again may come out differently: after a repair, or a later op.
            self._write_rows()
            self._step = min(self._step, replica.landed)
            with self._writing(), self._open("losses") as file:
                _cut(file, self._step)
        origin, initial = replica.log.init.step, replica.program.initial_rate
        first = max(self._step, end - LOSS_RING, origin)
        gap = 1 << max(0, (first - origin).bit_length() - _DENSE_BITS)
        losses, row, rate_until = replica.page.losses.data, b"", 0
        for step in range(first + (origin - first) % gap, end, gap):
            if step >= rate_until:
                rate, rate_until = replica.log.rate_at(step, initial)
                row = b"%%d,%%.9g,%.7g\n" % rate
            self._rows.append(row % (step, losses[step % LOSS_RING]))
        self._era, self._step = era, end

    def flush(self) -> None:
        self.follow()
        self._write_rows()

    def note(self, event: str) -> None:
        machine, time = self._machine, datetime.now(UTC).isoformat(timespec="milliseconds")
        if machine.replica.run:
            quoted = cell(event).replace('"', '""')
            with self._writing(), self._open("events") as file:
                file.write(f'{time},{machine.replica.step},{machine.context.rank},"{quoted}"\n'.encode())

    def _write_rows(self) -> None:
        if self._rows:
            with self._writing(), self._open("losses") as file:
                file.writelines(self._rows)
            self._rows.clear()

    def _open(self, name: str) -> BinaryIO:
        file = path_of(self._folder, self._machine.replica.run, name).open("a+b")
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
        for name in HEADERS:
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
