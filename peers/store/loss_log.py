"""A run's losses and faults, as CSV files. They are a record for people: no training ever reads them."""

import csv
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mesh.errors import StorageError
from mesh.peers.files import write_atomically

HEADERS = {"losses": b"step,loss,lr\n", "events": b"time,step,rank,event\n"}


class LossLog(NamedTuple):
    """Whole lines of both files, without the headers."""

    losses: Sequence[bytes]
    events: Sequence[bytes]

    @staticmethod
    def read(folders: Iterable[Path], run: int) -> "LossLog":
        """Merge peers' files, since each lacks the steps that it was away for."""
        losses: dict[float, bytes] = {}
        events: set[bytes] = set()
        for folder in folders:
            losses |= {step_of(line): line for line in _lines(folder, run, "losses")}
            events.update(line for line in _lines(folder, run, "events") if line.count(b",") >= 3)
        return LossLog([losses[step] for step in sorted(losses) if step < math.inf], sorted(events))

    def write(self, folder: Path, run: int | None = None) -> None:
        for name, lines in self._asdict().items():
            write_atomically(path_of(folder, run, name), HEADERS[name], *lines)

    def faults(self) -> list[tuple[int, str]]:
        rows = csv.reader(line.decode(errors="replace") for line in self.events)
        return [(int(row[1]), row[3]) for row in rows if len(row) == 4 and row[1].isdecimal()]


def path_of(folder: Path, run: int | None, name: str) -> Path:
    return folder / (f"{name}.csv" if run is None else f"run{run}-{name}.csv")


def _lines(folder: Path, run: int, name: str) -> list[bytes]:
    with suppress(FileNotFoundError), (path := path_of(folder, run, name)).open("rb") as file:
        if file.readline().startswith(HEADERS[name].rstrip() + b","):
            raise StorageError(f"{path} has more columns, from a newer lockstep-mesh; upgrade")
        return [line for line in file if line.endswith(b"\n")]
    return []


def step_of(line: bytes) -> float:
    """Infinite for a line that a crash has torn."""
    try:
        step, loss, rate = line.split(b",")
        return int(step) if line.endswith(b"\n") and math.isfinite(float(loss) + float(rate)) else math.inf
    except ValueError:
        return math.inf
