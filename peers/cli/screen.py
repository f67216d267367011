"""Draw the monitor's screen from peers' statuses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from mesh.peers.text import printable, speed, validation_line

_CHART_ROWS = 8
_BARS = " ▁▂▃▄▅▆▇█"
_KEPT_POINTS = 4096
# A healthy round's wait is shorter than this, and showing it would only flicker.
_NOTABLE_WAIT_S = 0.1
_STYLES = {"running": "green", "finished": "cyan", "halted": "bold red", "evicted": "bold red"}


@dataclass(frozen=True)
class Sighting:
    endpoint: str
    status: dict[str, Any] | None
    #: Why there is no status.
    failure: str


class LossHistory:
    """The losses seen of the current run, thinned as they pile up."""

    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []
        self._run = ""
        self._spacing = 1

    def add(self, sightings: Sequence[Sighting]) -> None:
        statuses = [s.status for s in sightings if s.status and s.status.get("losses")]
        if not statuses:
            return
        status = max(statuses, key=lambda status: status["step"])
        if status["run"] != self._run:
            self.points, self._run, self._spacing = [], status["run"], 1
        for step, loss in enumerate(status["losses"], status["step"] - len(status["losses"])):
            if step % self._spacing == 0 and (not self.points or step > self.points[-1][0]):
                self.points.append((step, loss))
        while len(self.points) > _KEPT_POINTS:
            self._spacing *= 2
            self.points = [point for point in self.points if point[0] % self._spacing == 0]


def render(sightings: Sequence[Sighting], history: LossHistory, width: int) -> RenderableType:
    table = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 0, 0, 1)
    )
    for title in (
        "rank",
        "state",
        "device",
        "step",
        "steps/s",
        "rate",
        "loss",
        "counters",
        "flags",
        "shards",
        "compute/send/wait",
    ):
        table.add_column(
            title, justify="left" if title in ("state", "device", "flags") else "right", overflow="fold"
        )
    remarks = []
    for sighting in sightings:
        table.add_row(*_row(sighting, sightings))
        remarks += _remarks(sighting)
    if known := [s.status["validation"] for s in sightings if s.status and "validation" in s.status]:
        remarks.insert(0, Text(validation_line(max(known, key=lambda fields: fields["step"]))))
    return Group(table, Text(), digest_verdict(sightings), *remarks, Text(), *_chart(history.points, width))


def digest_verdict(sightings: Sequence[Sighting]) -> Text:
    """Running peers are never seen at one step, so their recent audits are compared too."""
    digests: dict[tuple[int, str], dict[int, str]] = {}
    for status in (s.status for s in sightings if s.status and "audits" in s.status):
        for step, digest in status["audits"] + [(status["step"], status["digest"])] * bool(status["digest"]):
            digests.setdefault((step, status["run"]), {})[status["rank"]] = digest
    shared = [(len(ranks), key) for key, ranks in digests.items() if len(ranks) > 1]
    if not shared:
        return Text("digests: no two peers have been seen at one step", style="dim")
    differing = [key for _, key in shared if len(set(digests[key].values())) > 1]
    key = max(differing) if differing else max(shared)[1]
    if differing:
        listing = ", ".join(f"rank {rank} {digest[:12]}" for rank, digest in digests[key].items())
        return Text(printable(f"digests DIFFER at step {key[0]:,}: {listing}"), style="bold red")
    ranks, digest = ", ".join(map(str, digests[key])), next(iter(digests[key].values()))
    return Text(printable(f"digests agree at step {key[0]:,} on ranks {ranks}: {digest[:16]}"), style="green")


def _row(sighting: Sighting, sightings: Sequence[Sighting]) -> list[Text]:
    status = sighting.status
    if status is None:
        peers: list[str] = next((s.status["peers"] for s in sightings if s.status), [])
        rank = str(peers.index(sighting.endpoint)) if sighting.endpoint in peers else "?"
        return [
            Text(rank),
            Text("connecting" if sighting.failure == "connecting" else "unreachable", "bold red"),
        ]
    flags = ["ERR"] * status["err"] + [f"PENDING ROUND={status['round']}"] * status["pending"]
    cells = [
        str(status["rank"]),
        status["state"],
        status["device"],
        f"{status['step']:,}",
        speed(status.get("steps_per_s", 0)),
        "" if status["lr"] is None else f"{status['lr']:.4g}",
        "" if status["loss"] is None else f"{status['loss']:.4g}",
        "{steps}/{timeouts}/{inits}".format(**status["counters"]),
        " ".join(flags) or "-",
        str(status["shares"][status["rank"]]) if "shares" in status else "",
        _shares_of_time(status.get("step_time", {})) if status["state"] == "running" else "",
    ]
    styles = {1: _STYLES.get(status["state"], "yellow"), 8: "bold red" if flags else "dim"}
    return [Text(printable(cell), styles.get(column, "")) for column, cell in enumerate(cells)]


def _shares_of_time(seconds: dict[str, float]) -> str:
    """An update counts as computing."""
    if not (total := sum(seconds.values())):
        return ""
    parts = seconds["computing"] + seconds["updating"], seconds["sending"], seconds["waiting"]
    return "/".join(f"{100 * part / total:.0f}" for part in parts) + "%"


def _remarks(sighting: Sighting) -> list[Text]:
    status = sighting.status
    if status is None:
        return [] if sighting.failure == "connecting" else [Text(printable(sighting.failure), "red")]
    lines = [
        f"says: {trouble}"
        for trouble in (*status["trouble"], status.get("caution"), status.get("repair"))
        if trouble
    ]
    if status.get("waiting_on") and status["waiting_s"] >= _NOTABLE_WAIT_S:
        lines.append(
            f"has waited {status['waiting_s']:.1f} s on rank {', '.join(map(str, status['waiting_on']))}"
        )
    if status.get("activity"):
        lines.append(f"is {status['activity']}")
    if status.get("covering"):
        lines.append(f"covers for rank {', '.join(map(str, status['covering']))}")
    return [Text(printable(f"rank {status['rank']} {line}"), "yellow") for line in lines]


def _chart(points: Sequence[tuple[int, float]], width: int) -> list[Text]:
    """Each column is the mean loss of its steps, or else the last one seen, on a log scale."""
    if len(points) < 2:
        return []
    first, last = points[0][0], points[-1][0]
    columns = max(1, min(width - 12, 100, last - first + 1))
    buckets: list[list[float]] = [[] for _ in range(columns)]
    for step, loss in points:
        buckets[(step - first) * columns // (last - first + 1)].append(loss)
    levels: list[float] = []
    for bucket in buckets:
        levels.append(math.log10(max(sum(bucket) / len(bucket), 1e-30)) if bucket else levels[-1])
    low, high = min(levels), max(levels)
    heights = [1 + round((level - low) / max(high - low, 1e-3) * (8 * _CHART_ROWS - 1)) for level in levels]
    lines = [Text(f"loss (log scale), steps {first:,} to {last:,}", "bold")]
    for row in reversed(range(_CHART_ROWS)):
        label = {_CHART_ROWS - 1: f"{10**high:.4g}", 0: f"{10**low:.4g}"}.get(row, "")
        bars = "".join(_BARS[min(8, max(0, height - 8 * row))] for height in heights)
        lines.append(Text.assemble((f"{label:>9} │", "dim"), (bars, "cyan")))
    return lines
