"""`mesh plot`: draw runs' losses and validations; for one run, with its changes of rate and its faults."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mesh.errors import BadValue
from mesh.ops import Op, rate_from_bits
from mesh.peers.store.history import History
from mesh.peers.store.loss_log import TRAINING_LOSS, VALIDATION_LOSS, LossLog
from mesh.peers.store.outdir import history_in
from mesh.peers.text import printable

_SMOOTH_POINTS, _MOST_LABELS = 200, 12


def plot(folders: Sequence[Path], out: Path) -> None:
    figure = draw(*folders)
    if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise BadValue(f"--out must end in a picture's format, such as .png, .svg or .pdf; not {out.name}")
    figure.savefig(out, dpi=130)


def draw(*folders: Path) -> Figure:
    """Each validation metric other than the loss gets axes of its own, below."""
    histories = list(map(history_in, folders))
    logs = [LossLog.read(history.folders, history.log.run) for history in histories]
    runs = [{tag: np.array(points).T for tag, points in log.series().items()} for log in logs]
    if idle := [folder for folder, log in zip(folders, logs, strict=True) if not log.losses]:
        raise BadValue(f"the run in {idle[0]} has taken no step yet")
    metrics = sorted(
        {tag for run in runs for tag in run if tag.startswith("validation/")} - {VALIDATION_LOSS}
    )
    figure = Figure((9, 4.5 + 2.5 * len(metrics)), layout="constrained")
    heights = [9] + [5] * len(metrics)
    axes, *lower = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights).flat
    is_positive = all(run[TRAINING_LOSS][1].min() > 0 for run in runs)
    axes.set(ylabel="loss", yscale="log" if is_positive else "linear")
    for number, (folder, run) in enumerate(zip(folders, runs, strict=True)):
        # A dollar would start a formula, and a leading underscore would hide the label.
        name = f" {printable(str(folder))}: ".replace("$", r"\$") if len(folders) > 1 else ""
        _draw_losses(axes, run[TRAINING_LOSS], f"C{number}", name)
        colour = f"C{number}" if name else "C1"
        for own, tag in zip([axes, *lower], [VALIDATION_LOSS, *metrics], strict=True):
            if tag in run:
                own.plot(*run[tag], "o--", color=colour, markersize=3, label=name + tag.replace("/", " "))
    if len(folders) == 1:
        _mark_events(axes, histories[0], logs[0], runs[0][TRAINING_LOSS][0, -1])
    for own in (axes, *lower):
        own.grid(alpha=0.25)
        own.legend(loc="upper right" if own is axes else "best")
    own.set(xlabel="step")
    return figure


def _draw_losses(axes: Axes, points: np.ndarray, colour: str, name: str) -> None:
    each = points.shape[1] // _SMOOTH_POINTS
    label = None if name and each > 1 else f"{name}loss"
    axes.plot(*points, color=colour, alpha=0.3 if each > 1 else 1, linewidth=0.8, label=label)
    if each > 1:
        means = (values[len(values) % each :].reshape(-1, each).mean(axis=1) for values in points)
        axes.plot(*means, color=colour, label=f"{name}mean of {each} rows")


def _mark_events(axes: Axes, history: History, loss_log: LossLog, last_step: float) -> None:
    entries = history.log.entries[history.log.run :]
    rates = {
        e.step: rate_from_bits(e.rate_bits) for e in entries if e.op is Op.SET_LR and e.step <= last_step
    }
    faults = sorted({step for step, _ in loss_log.faults()})
    across = axes.get_xaxis_transform()
    if rates:
        axes.vlines(list(rates), 0, 1, "C2", "dashed", label="rate changed", transform=across)
    if faults:
        axes.vlines(faults, 0, 1, "C3", "dotted", label="fault or restart", transform=across)
    for step, rate in list(rates.items())[-_MOST_LABELS:]:
        axes.text(step, 0.02, f" lr {rate:.3g}", transform=across, rotation=90, ha="right", color="C2")
