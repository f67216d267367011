"""The script of docs/ddp.md. Run it alone with `python`, or on several peers with `mesh run`."""

import torch
from torch import nn

from mesh.torch import init, join

device = init().device
torch.manual_seed(0)
points = torch.randn(4096, 2)
dataset = torch.utils.data.TensorDataset(points, (points.norm(dim=1) > 1).long())
model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 256)


def loss(batch):
    x, y = batch
    return nn.functional.cross_entropy(model(x), y)


for step in join(model, optimizer, dataset, batch=64, epochs=4, state=[schedule], out="runs/loop"):
    value = step.backward(loss)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    if step.leader and step.number % 64 == 63:
        print(f"epoch {step.epoch}: loss {value:.3f}")
