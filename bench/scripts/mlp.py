"""The rival's MLP, optimiser and data in a loop over `join`, for `mesh run`."""

import torch

from bench.rival import data_of, model_of
from mesh.torch import join

if __name__ == "__main__":
    torch.set_flush_denormal(True)
    model, (x, y, batch) = model_of("mlp"), data_of("mlp", "cpu")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for step in join(model, optimizer, torch.utils.data.TensorDataset(x, y), batch=batch, drop_last=True):
        step.backward(lambda shard: torch.nn.functional.cross_entropy(model(shard[0]), shard[1]))
        optimizer.step()
