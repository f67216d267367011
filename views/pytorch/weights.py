"""A module's weights as arrays, and back; and a model as the folder that Hugging Face's libraries load."""

import logging
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from torch import nn

from mesh.errors import BadValue
from mesh.kernels.core.backend import Array
from mesh.views.pytorch.compiling import unwrapped
from mesh.views.pytorch.nested import raw_bytes
from mesh.views.pytorch.tensors import Modules, plain_name

_log = logging.getLogger("mesh")
_DDP_PREFIX = "module."


def tensors_of(models: Modules) -> dict[str, torch.Tensor]:
    """The models' `state_dict`s, with the tensors themselves."""
    return {
        plain_name(prefix + name): value
        for prefix, model in models.items()
        for name, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, torch.Tensor)
    }


def to_array(tensor: torch.Tensor) -> Array:
    """A copy, of the same type."""
    name = str(tensor.dtype).removeprefix("torch.")
    return (
        np.frombuffer(raw_bytes(tensor), getattr(ml_dtypes, name, name)).reshape(tuple(tensor.shape)).copy()
    )


def to_tensor(array: Array) -> torch.Tensor:
    data = torch.tensor(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return data.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def adopt(models: Modules, weights: Mapping[str, Array], strict: bool) -> None:
    """Names may have the prefixes of DDP and `torch.compile`, and a tied tensor may be there once."""
    ours, given = tensors_of(models), {plain_name(name): value for name, value in weights.items()}
    if given.keys().isdisjoint(ours):
        given = {name.removeprefix(_DDP_PREFIX): value for name, value in given.items()}
    if given.keys().isdisjoint(ours):
        raise BadValue(f"model.weights has none of the model's names, only {sorted(weights)[:8]}")
    if strict and (unknown := given.keys() - ours.keys()):
        raise BadValue(f"the weights have {min(unknown)!r}, which the model lacks")
    filled = {(ours[name].data_ptr(), ours[name].shape) for name in given.keys() & ours.keys()}
    for name, tensor in ours.items():
        if name in given:
            if given[name].shape != tensor.shape:
                raise BadValue(
                    f"the weights have {name!r} as {given[name].shape}, but the model needs "
                    f"{tuple(tensor.shape)}"
                )
            tensor.detach().copy_(to_tensor(given[name]))
        elif (tensor.data_ptr(), tensor.shape) in filled:
            continue
        elif strict:
            raise BadValue(f"the weights have no {name!r}, which the model needs")
        else:
            _log.warning("model.weights has no %r, so it starts afresh", name)


def save_pretrained(model: nn.Module, folder: Path) -> None:
    """A PEFT model saves its adapter. The tokenizer is that of the model from which this one was loaded."""
    model = unwrapped(model)
    if not hasattr(model, "save_pretrained"):
        raise BadValue(
            f"--format pretrained is for models of Transformers and PEFT, not for a {type(model).__name__}"
        )
    model.save_pretrained(folder)
    if source := getattr(getattr(model, "config", None), "name_or_path", ""):
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(source)
        except (OSError, ValueError, KeyError) as error:
            _log.warning(
                "no tokenizer is saved, since that of %s does not load: %s", source, str(error)[:200]
            )
            return
        # For a folder without a tokenizer's files, Transformers makes one of nothing but special tokens.
        if len(tokenizer) > len(tokenizer.all_special_ids):
            tokenizer.save_pretrained(folder)
