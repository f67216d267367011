"""Run a loop over `join` in this process, and the same steps on whole batches in plain float64."""

import copy

import torch

from mesh.torch import join


def joined(model, optimizer, dataset, loss, after=lambda step: None, **settings):
    """Each step's batch is the whole data set, unless the settings say otherwise. Return the losses."""
    losses = []
    for step in join(model, optimizer, dataset, **{"batch": len(dataset), "steps": 3, **settings}):
        losses.append(step.backward(loss))
        optimizer.step()
        after(step)
    return losses


def oracle(model, loss, steps=3, make=lambda parameters: torch.optim.SGD(parameters, 0.1)):
    """`loss` takes a copy of the model. Return the losses, and that copy."""
    twin, losses = copy.deepcopy(model).double(), []
    optimizer = make(twin.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        (value := loss(twin)).backward()
        optimizer.step()
        losses.append(value.item())
    return losses, twin


def assert_alike(model, twin, tolerance=2e-6):
    for (name, ours), theirs in zip(model.state_dict().items(), twin.state_dict().values(), strict=True):
        torch.testing.assert_close(
            ours.double().cpu(), theirs.double().cpu(), atol=tolerance, rtol=tolerance, msg=name
        )
