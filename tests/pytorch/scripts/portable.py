"""Exact mode around a loop with dropout, batch norm, a sampler, workers, metrics, validation and a mean."""

import sys

import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import WeightedRandomSampler

from mesh.torch import exact, init, join


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return len(labels)

    def __getitem__(self, index):
        return images[index] + 0.1 * torch.randn(2, 6, 6), labels[index]


def loss(batch):
    logits = model(batch[0])
    return functional.cross_entropy(logits, batch[1], reduction="sum"), len(logits), {"sums": logits.sum(0)}


def sampler(_epoch, generator):
    return WeightedRandomSampler(1 / labels.bincount()[labels], 32, generator=generator)


with exact(seed=1):
    device, labels = init().device, torch.randint(3, (50,))
    images = torch.randn(50, 2, 6, 6) + labels.view(-1, 1, 1, 1)
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.Flatten(2)),
        *(nn.TransformerEncoderLayer(16, 2, 8, batch_first=True), nn.Flatten(), nn.Linear(64, 3)),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=init().rank == 1 or device.type == "cuda")
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, 12)
    state = {"schedule": schedule, "mean": AveragedModel(model).eval(), "sums": torch.zeros(3)}
    settings = {"batch": 12, "steps": 12, "sampler": sampler, "workers": init().rank, "out": sys.argv[1]}
    for step in join(model, optimizer, Noisy(), state=state, **settings):
        step.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        state["mean"].update_parameters(model)
        state["sums"] += step.metrics["sums"]
        if step.number % 5 == 2:
            state["guesses"] = torch.cat(step.map(lambda batch: state["mean"](batch[0]), Noisy())).tolist()
            step.keep("validated")
