"""The loop of examples/lora.py, for `mesh run`: TEXT STEPS FILE.

It writes the steps a second to the file. The first step is not timed, since it also tries the loss.
"""

import runpy
import sys
import time
from pathlib import Path

import torch

from bench.works import ROOT
from mesh.torch import join, model_loss


def main(text: str, steps: int, figure: Path) -> None:
    example, times = runpy.run_path(str(ROOT / "examples/lora.py")), []
    model, dataset = example["build"](), example["paragraphs"](text)
    (optimizer, schedule), loss = example["optimizer_of"](model, 10**6), model_loss(model)
    settings = {"batch": example["BATCH"], "collate": example["pad"], "state": [schedule]}
    for step in join(model, optimizer, dataset, **settings):
        times.append(time.perf_counter())
        if step.leader and step.number == steps + 1:
            figure.write_text(str(steps / (times[-1] - times[1])))
        step.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
