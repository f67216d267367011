"""The progress bar of `mesh run`, on standard error."""

import time
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from mesh.peers.text import printable

# Without a terminal there is no bar, only a line this often.
_LINE_INTERVAL_S = 10.0


class TrainingBar:
    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._progress = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[figures]}"),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("starting", total=None, figures="")
        self._line_due_s = time.monotonic() + _LINE_INTERVAL_S

    def __enter__(self) -> Self:
        self._progress.__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        self._progress.__exit__(*failure)

    def say(self, line: str) -> None:
        self._console.print(printable(line))

    def hint(self, line: str) -> None:
        self._console.print(printable(line), style="dim")

    def show(self, status: dict[str, Any]) -> None:
        step, end = status["step"], status.get("end")
        figures = f"step {step:,}" + (f" of {end:,}" if end else "")
        if status["loss"] is not None:
            figures += f"  loss {status['loss']:.4g}  {status['steps_per_s']:,.0f} steps/s"
        self._progress.update(
            self._task, description=status["state"], completed=step, total=end, figures=figures
        )
        if not self._console.is_terminal and time.monotonic() >= self._line_due_s:
            self._line_due_s = time.monotonic() + _LINE_INTERVAL_S
            self.say(f"{status['state']}: {figures}")
