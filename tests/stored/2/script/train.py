import collections
import sys

import torch

from mesh.torch import join

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
model[0].requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4)
rows = (torch.arange(120).reshape(40, 3) * 37 % 64 - 32) / 32
state = {"schedule": schedule, "recent": collections.deque(maxlen=3), "turns": 0}


def sampler(epoch, generator):
    return torch.randperm(len(rows), generator=generator)[:32]


def loss(x):
    return (model(x)[:, 0] - x.sum(1)).square().mean()


for step in join(
    model, optimizer, rows, batch=8, shards=2, steps=12, sampler=sampler, state=state, out=sys.argv[1]
):
    state["recent"].append(step.backward(loss))
    optimizer.step()
    schedule.step()
    state["turns"] += 1
    if step.number == 2:
        step.keep("early")
print("turns:", state["turns"])
