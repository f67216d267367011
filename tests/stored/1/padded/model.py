import torch


def build():
    return torch.nn.Sequential(torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8))


def examples():
    x = torch.arange(240).reshape(40, 6) * 5 % 8
    is_padding = torch.arange(6) > torch.arange(40)[:, None] % 6
    return torch.utils.data.TensorDataset(x, (7 - x).masked_fill(is_padding, -100))
