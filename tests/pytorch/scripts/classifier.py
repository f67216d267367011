"""A weighted sampler, mixup, EMA, a thaw, validation, a plateau scheduler, an early stop, kept weights."""

import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import WeightedRandomSampler, default_collate

from mesh.torch import init, join

torch.manual_seed(0)
labels = (torch.rand(150) < 0.2).long() + (torch.rand(150) < 0.1)
images = torch.randn(150, 2, 6, 6) + labels.view(-1, 1, 1, 1)
rarity = 1 / labels[:110].bincount()[labels[:110]]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 110

    def __getitem__(self, index):
        return images[index] + 0.1 * torch.randn(2, 6, 6), labels[index]


def mixup(examples):
    (x, y), share = default_collate(examples), np.random.beta(0.4, 0.4)
    y, other = functional.one_hot(y, 3).float(), torch.randperm(len(x))
    return share * x + (1 - share) * x[other], share * y + (1 - share) * y[other]


def sampler(_epoch, generator):
    return WeightedRandomSampler(rarity, 64, generator=generator)


model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3))
model.to(init().device, memory_format=torch.channels_last)[0].requires_grad_(False)
average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7), use_buffers=True).eval()
optimizer = torch.optim.SGD(model[1:].parameters(), 0.05, momentum=0.9)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.3)
record = {"best": float("inf"), "losses": []}
state = {"average": average, "plateau": plateau, "record": record}


def loss(batch):
    logits = model(batch[0])
    right = (logits.argmax(1) == batch[1].argmax(1)).sum()
    return functional.cross_entropy(logits, batch[1], reduction="sum"), len(logits), {"right": right}


def validate(batch):
    return functional.cross_entropy(average(batch[0]), batch[1], reduction="sum").item()


held_out, workers = list(zip(images[110:], labels[110:], strict=True)), int(sys.argv[2])
settings = {"batch": 16, "epochs": 50, "collate": mixup, "sampler": sampler, "workers": workers}
for step in join(model, optimizer, Noisy(), state=state, out=sys.argv[1], **settings):
    if step.number == 5:
        optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.01})
    step.backward(loss)
    optimizer.step()
    average.update_parameters(model)
    if step.number % 4 == 3:
        record["losses"].append(sum(step.map(validate, held_out, batch=7, collate=default_collate)))
        plateau.step(record["losses"][-1])
        if record["losses"][-1] < 0.8 * record["best"]:
            record["best"] = record["losses"][-1]
            step.keep("best")
        if step.leader:
            print("validated", step.number, step.epoch, step.metrics["right"], record["losses"][-1])
        if optimizer.param_groups[0]["lr"] < 0.002:
            break
print("the end", init().leader, record, [tensor.sum().item() for tensor in average.state_dict().values()])
