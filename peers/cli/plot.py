"""`mesh plot`: draw a run's loss, with its changes of rate and its faults."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from mesh.errors import BadValue
from mesh.ops import Op, rate_from_bits
from mesh.peers.store.loss_log import LossLog
from mesh.peers.store.outdir import history_in

_SMOOTH_POINTS, _MOST_LABELS = 200, 12


def plot(folder: Path, out: Path) -> None:
    figure = draw(folder)
    if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise BadValue(f"--out must end in a picture's format, such as .png, .svg or .pdf; not {out.name}")
    figure.savefig(out, dpi=130)


def draw(folder: Path) -> Figure:
    history = history_in(folder)
    loss_log = LossLog.read(history.folders, history.log.run)
    if not loss_log.losses:
        raise BadValue(f"the run in {folder} has taken no step yet")
    steps, losses, _ = np.loadtxt(loss_log.losses, delimiter=",", ndmin=2).T
    figure = Figure((9, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="step", ylabel="training loss", yscale="log" if losses.min() > 0 else "linear")
    axes.grid(alpha=0.25)
    each = len(steps) // _SMOOTH_POINTS
    axes.plot(steps, losses, color="C0", alpha=0.3 if each > 1 else 1, linewidth=0.8, label="loss")
    if each > 1:
        means = (values[len(values) % each :].reshape(-1, each).mean(axis=1) for values in (steps, losses))
        axes.plot(*means, color="C0", label=f"mean of {each} rows")
    entries = history.log.entries[history.log.run :]
    rates = {
        e.step: rate_from_bits(e.rate_bits) for e in entries if e.op is Op.SET_LR and e.step <= steps[-1]
    }
    faults = sorted({step for step, _ in loss_log.faults()})
    across = axes.get_xaxis_transform()
    if rates:
        axes.vlines(list(rates), 0, 1, "C2", "dashed", label="rate changed", transform=across)
    if faults:
        axes.vlines(faults, 0, 1, "C3", "dotted", label="fault or restart", transform=across)
    for step, rate in list(rates.items())[-_MOST_LABELS:]:
        axes.text(step, 0.02, f" lr {rate:.3g}", transform=across, rotation=90, ha="right", color="C2")
    axes.legend(loc="upper right")
    return figure
