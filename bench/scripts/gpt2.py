"""The loop of bench/nccl.py, for `mesh run`: FIRST STEPS FILE.

It writes to the file the tokens a second of so many steps from the first. Earlier ones let the peers connect.
"""

import sys
from pathlib import Path

import torch

from bench.gpt2 import CONTEXT, ROWS, now, update
from bench.nccl import build, loss_of, tokens
from mesh.torch import join

SHARDS = 2


def main(first: int, steps: int, figure: Path) -> None:
    (model, optimizer), dataset, times = build(), torch.utils.data.TensorDataset(tokens()), {}
    for step in join(model, optimizer, dataset, batch=ROWS * SHARDS, shards=SHARDS):
        if step.number in (first, first + steps):
            times[step.number] = now()
        if step.leader and step.number == first + steps:
            figure.write_text(str(steps * SHARDS * ROWS * CONTEXT / (times[first + steps] - times[first])))
        step.backward(lambda batch: loss_of(model, batch[0]))
        update(model, optimizer)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
