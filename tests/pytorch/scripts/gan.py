"""Two models, two optimisers and two rounds a step. Nothing is seeded before join."""

import sys

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from mesh.torch import init, join

device = init().device
torch.manual_seed(int(sys.argv[2])) if sys.argv[2:] else None
maker = nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2)).to(device)
spectral = nn.utils.parametrizations.spectral_norm
critic = nn.Sequential(
    spectral(nn.Linear(2, 32)), nn.LeakyReLU(), nn.Dropout(0.1), spectral(nn.Linear(32, 1))
).to(device)
for_maker, for_critic = torch.optim.Adam(maker.parameters(), 1e-2), torch.optim.RMSprop(critic.parameters())
angles = torch.arange(100) * 0.37
ring = torch.stack([angles.cos(), angles.sin()], 1)


def judged(points, truth):
    scores = critic(points)
    return bce(scores, torch.full_like(scores, truth))


def made(real):
    return maker(torch.randn(len(real), 4, device=device))


models, optimizers = [maker, critic], [for_maker, for_critic]
for step in join(models, optimizers, ring, batch=20, shards=5, steps=24, out=sys.argv[1]):
    step.backward(lambda real: judged(real, 1) + judged(made(real).detach(), 0), critic.parameters())
    for_critic.step()
    if step.number % 3:
        step.backward(lambda real: judged(made(real), 1), maker)
        for_maker.step()
