import torch
from torch import nn


def build():
    return nn.Sequential(nn.Linear(7, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.2), nn.Linear(8, 3))


def data():
    x = torch.randn(40, 7)
    return torch.utils.data.TensorDataset(x, x[:, :3].argmax(1))


def optimizer(model):
    return torch.optim.AdamW(model.parameters(), 0.02)
