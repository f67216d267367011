"""Predict from the saved weights of a job's PyTorch model, or save them as Hugging Face's libraries do."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mesh.errors import BadValue
from mesh.kernels.core.backend import Array
from mesh.program import Floats
from mesh.views.data.arrays import read_named_arrays
from mesh.views.pytorch.code import Code
from mesh.views.pytorch.datasets import DataSet
from mesh.views.pytorch.job.examples import as_inputs, inputs_and_targets, without_labels
from mesh.views.pytorch.job.module import INFERENCE_ROWS, LOSS_PREFIX, UserModule
from mesh.views.pytorch.runtime import Runtime, choose_device
from mesh.views.pytorch.weights import adopt, save_pretrained, tensors_of
from mesh.views.spec.features import Features
from mesh.views.spec.job import ModelSpec, names_function
from mesh.views.spec.saved import Origin

# Examples of several inputs are often long texts.
_COMPOUND_ROWS = 32


class SavedModule:
    def __init__(
        self,
        spec: ModelSpec,
        features: Features,
        weights: dict[str, Array],
        device: str,
        origin: Origin,
        precision: str = "fp32",
    ) -> None:
        exact = precision if spec.exact else ""
        code, self._features, self._origin = Code(origin.job_folder, exact), features, origin
        self._user = UserModule(spec, 0, code, Runtime(choose_device(device), 1, exact=exact))
        code.warn_of_edits(origin.fingerprint)
        ours = tensors_of(models := {"": self._user.module})
        adopt(
            models,
            {n: w for n, w in weights.items() if n in ours or not n.startswith(LOSS_PREFIX)},
            strict=True,
        )

    def predict(self, inputs: Array) -> Floats:
        return self._user.predict(inputs, self._features)

    def outputs(self, inputs: Array | Path) -> dict[str, Floats]:
        """`inputs` is flat rows, an .npz file of the module's arguments, or FILE.py:NAME of a data set."""
        if not isinstance(inputs, Path):
            starts = range(0, len(inputs), INFERENCE_ROWS)
            return self._user.outputs(
                as_inputs(inputs[at : at + INFERENCE_ROWS], self._features) for at in starts
            )
        return self._user.outputs(
            self._from_function(inputs) if names_function(str(inputs)) else _from_arrays(inputs)
        )

    def save_pretrained(self, folder: Path) -> None:
        with self._user.code.running("saving the model"):
            save_pretrained(self._user.module, folder)

    def _from_function(self, reference: Path) -> Iterator[Any]:
        """The examples are as in training. Their targets are not looked at, and a dict needs none."""
        code, collate = self._user.code, self._origin.collate
        # A generator's body runs where it is read, which is inside `code.running`.
        dataset = DataSet(
            code.function(str(reference.absolute()))(),
            code.function(collate) if collate else None,
            reference.name,
        )
        for start in range(0, dataset.count, _COMPOUND_ROWS):
            batch = dataset.fetch(np.arange(start, min(start + _COMPOUND_ROWS, dataset.count)))
            x, _ = inputs_and_targets(batch)
            yield without_labels(x) if x is batch else x


def _from_arrays(path: Path) -> Iterator[Any]:
    """Arrays that were saved without names are passed by place."""
    arrays = without_labels(read_named_arrays(path))
    if len(counts := {array.shape[:1] for array in arrays.values()}) != 1 or counts & {(), (0,)}:
        raise BadValue(f"each array in {path} must have a row for each example, and there must be some")
    for start in range(0, counts.pop()[0], _COMPOUND_ROWS):
        rows = {name: torch.tensor(array[start : start + _COMPOUND_ROWS]) for name, array in arrays.items()}
        yield list(rows.values()) if all(name.startswith("arr_") for name in rows) else rows
