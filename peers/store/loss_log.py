"""A run's losses, validations and faults, as CSV files. They are for people: no training reads them."""

import csv
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mesh.errors import StorageError
from mesh.peers.files import write_atomically

HEADERS = {"losses": b"step,loss,lr\n", "events": b"time,step,rank,event\n"}
VALIDATION = "validation"
TRAINING_LOSS, VALIDATION_LOSS = "training/loss", "validation/loss"


class LossLog(NamedTuple):
    """Whole lines of the files. Only the validations have their header, which names the metric."""

    losses: Sequence[bytes]
    events: Sequence[bytes]
    validations: Sequence[bytes] = ()

    @staticmethod
    def read(folders: Iterable[Path], run: int) -> "LossLog":
        """Merge peers' files, since each lacks the steps that it was away for."""
        losses: dict[float, bytes] = {}
        events: set[bytes] = set()
        validations: list[list[bytes]] = [[]]
        for folder in folders:
            with suppress(FileNotFoundError):
                validations.append(path_of(folder, run, VALIDATION).read_bytes().splitlines(keepends=True))
            losses |= {step_of(line): line for line in _lines(folder, run, "losses")}
            events.update(line for line in _lines(folder, run, "events") if line.count(b",") >= 3)
        # A state holds all the validations before it, so each peer's file is whole.
        furthest = max(validations, key=lambda lines: int(lines[-1].partition(b",")[0]) if lines[1:] else -1)
        return LossLog([losses[step] for step in sorted(losses) if step < math.inf], sorted(events), furthest)

    def write(self, folder: Path, run: int | None = None) -> None:
        for name, lines in (("losses", self.losses), ("events", self.events)):
            write_atomically(path_of(folder, run, name), HEADERS[name], *lines)
        if self.validations:
            write_atomically(path_of(folder, run, VALIDATION), *self.validations)

    def series(self) -> dict[str, list[tuple[int, float]]]:
        """Steps and values, by tags such as training/loss and validation/accuracy."""
        series: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for kind, lines in (("training", [HEADERS["losses"], *self.losses]), (VALIDATION, self.validations)):
            for row in csv.DictReader(line.decode() for line in lines):
                step = int(row.pop("step"))
                for name, value in row.items():
                    series[f"{kind}/{name}"].append((step, float(value)))
        return series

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
