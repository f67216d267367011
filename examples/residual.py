"""A PyTorch model, a loss and two data sets, for residual.toml. The data is synthetic: noisy tones."""

import math

import torch
from torch import nn

PITCHES, SAMPLES = 6, 64


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.inner = nn.Sequential(
            nn.Conv1d(channels, channels, 5, padding=2, bias=False), nn.BatchNorm1d(channels), nn.GELU()
        )

    def forward(self, x):
        return x + self.inner(x)


def build():
    return nn.Sequential(
        *(nn.Conv1d(1, 16, 9, stride=2), Block(16), Block(16), nn.AvgPool1d(28)),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, PITCHES)),
    )


def loss(logits, labels):
    return nn.functional.cross_entropy(logits, labels, label_smoothing=0.05)


class Tones(torch.utils.data.Dataset):
    """Each visit draws a new phase and new noise. Those draws repeat, because every shard is seeded."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        pitch = index % PITCHES
        angles = torch.arange(SAMPLES) * (0.2 + 0.25 * pitch) + 2 * math.pi * torch.rand(1)
        return (angles.sin() + 0.5 * torch.randn(SAMPLES))[None], pitch


def train_set():
    return Tones(3000)


def test_set():
    return Tones(600)
