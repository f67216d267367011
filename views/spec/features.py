"""What a model's inputs and outputs mean. It is stored with the weights."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np

from mesh.program import Floats
from mesh.schema import Range, added

Size = Annotated[int, Range(1, 2**31 - 1)]
#: Ids pass through float32.
Vocabulary = Annotated[int, Range(0, 2**24)]


@dataclass(frozen=True)
class Encoding:
    """How a table's column becomes inputs: one for each of its categories, or else one number."""

    #: The empty one stands for a gap.
    categories: tuple[str, ...] = added(())
    #: The number that stands for a gap.
    fill: float = added(0.0)
    #: Subtracted in float64, if the numbers would lose their differences in float32.
    offset: float = added(0.0)
    #: Whether the numbers had a percent sign.
    percent: bool = added(False)

    @property
    def width(self) -> int:
        return len(self.categories) or 1


@dataclass(frozen=True)
class Features:
    #: One example's shape.
    shape: Annotated[tuple[Size, ...], Range(1, 8)]
    #: For a table, the input columns in the model's order, and the target column.
    columns: tuple[str, ...] = ()
    label: str = ""
    #: The class of each output, where labels are not simply its index.
    classes: tuple[str, ...] = ()
    is_classifier: bool = False
    #: An input becomes (x - shift) * scale. Each has one entry, or one for each place of the last axis.
    shift: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    #: If the inputs are token ids, how many there are.
    vocabulary: Vocabulary = 0
    #: For a language model, what its tokens are.
    tokens: Literal["none", "bytes", "ids"] = "none"
    #: For a PyTorch data set, whether an input is one tensor, which is passed on as it is, or several.
    inputs: Literal["file", "tensor", "compound"] = "file"
    #: If targets were standardised, each one's mean and deviation.
    target_mean: tuple[float, ...] = ()
    target_deviation: tuple[float, ...] = ()
    #: One for each of `columns`. Without them, every cell must be a number.
    encodings: tuple[Encoding, ...] = added(())
    #: In place of `label`, a regression's several target columns.
    labels: tuple[str, ...] = added(())
    #: These three are as the job's keys. The last may also have been learned.
    id: str = added("")
    missing: tuple[str, ...] = added(())
    decimal: str = added("")
    #: If the table had no header, how many columns it had.
    numbered_columns: int = added(0)

    @property
    def targets(self) -> tuple[str, ...]:
        return self.labels or (self.label,) * bool(self.label)

    def in_target_units(self, outputs: Floats) -> Floats:
        if not self.target_mean:
            return outputs
        deviation, mean = (np.array(v, np.float32) for v in (self.target_deviation, self.target_mean))
        restored: Floats = outputs * deviation + mean
        return restored


def flat_outputs(outputs: Mapping[str, Floats], features: Features) -> Floats:
    """One row an example: a classifier's logits, or else all of a model's outputs side by side."""
    chosen = (
        [outputs.get("logits", next(iter(outputs.values())))] if features.is_classifier else outputs.values()
    )
    return np.concatenate([output.reshape(len(output), -1) for output in chosen], axis=1)


def name_key(name: str) -> str:
    """Columns and classes match whatever their letter case, Unicode form and the spaces around them."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def spread(count: int) -> Floats:
    """The points -1 + (2 i) / (count - 1), in float32."""
    points: Floats = np.float32(-1) + np.arange(0, 2 * count, 2, dtype=np.float32) / np.float32(count - 1)
    return points
