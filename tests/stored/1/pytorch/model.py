import torch


def build():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))


def examples():
    x = (torch.arange(600).reshape(200, 3) * 37 % 64 - 32) / 32
    return torch.utils.data.TensorDataset(x, (x[:, 0] > x[:, 2]).long())
