"""The progress bar of `mesh run`, on standard error."""

import logging
import time
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from mesh.peers.text import printable, speed

_log = logging.getLogger("mesh")
# Without a terminal there is no bar, only a line this often.
_LINE_INTERVAL_S = 10.0


class TrainingBar:
    def __init__(self, is_wanted: bool = True) -> None:
        console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[figures]}", markup=False),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not (is_wanted and console.is_terminal),
        )
        self._task = self._progress.add_task("starting", total=None, figures="")
        self._line_due_s = time.monotonic() + _LINE_INTERVAL_S

    def __enter__(self) -> Self:
        self._progress.__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._progress.__exit__(*failure)

    def show(self, status: dict[str, Any]) -> None:
        step, end = status["step"], status.get("end")
        figures = f"step {step:,}" + (f" of {end:,}" if end else "")
        if status.get("loss") is not None:
            figures += f"  loss {status['loss']:.4g}  {speed(status['steps_per_s'])} steps/s"
        if (validation := status.get("validation")) and validation["value"] is not None:
            figures += f"  validation {printable(validation['metric'])} {validation['value']:.4g}"
        if status["state"] != "running" and status.get("waiting_for"):
            figures += f"  waiting for {printable(status['waiting_for'])}"
        self._progress.update(
            self._task, description=status["state"], completed=step, total=end, figures=figures
        )
        if self._progress.disable and time.monotonic() >= self._line_due_s:
            self._line_due_s = time.monotonic() + _LINE_INTERVAL_S
            _log.info("%s: %s", status["state"], figures)
