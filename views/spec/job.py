"""Read a job file."""

import re
import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from mesh.errors import BadValue
from mesh.limits import Shards, Step
from mesh.schema import Range, added, changed_fields, choose, parse
from mesh.views.spec.features import Vocabulary

MAX_JOB_BYTES = 1 << 20
MAX_WORKERS = 64
DEFAULT_SHARDS = 4
_DECAYING = ("cosine", "linear")
Precision = Literal["fp32", "fixed16"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
_FOR_DATA_SETS = {"train", "test", "validation", "classes", "collate", "workers"}
_LOSSES = ("cross_entropy", "mse", "mae", "bce", "bce_with_logits")

Metric = Literal["loss", "accuracy", "auc", "f1", "mae", "rmse"]

Fraction = Annotated[float, Range(0, 0.999999)]
#: In a table without a header, a column's name is its number.
Column = str | int


def names_function(text: str) -> bool:
    """Whether a value has the form FILE.py:NAME."""
    return re.fullmatch(r".+\.py:\w+", text) is not None


def epoch_steps(examples: int, batch: int, drops_last: bool) -> int:
    if drops_last and examples < batch:
        raise BadValue(f"drop_last leaves nothing: an epoch has {examples} examples, and a batch {batch}")
    return examples // batch if drops_last else -(-examples // batch)


def _require_function(key: str, value: str, example: str) -> None:
    if value and not names_function(value):
        raise BadValue(f'{key} must name a function, as in "{example}"; not {value[:60]!r}')


@dataclass(frozen=True)
class Augmentation:
    type: Literal["flip", "crop"]
    #: How far a crop may move the picture.
    pad: Annotated[int, Range(0, 1024)] = 0

    def __post_init__(self) -> None:
        if (self.type == "crop") != bool(self.pad):
            raise BadValue("in data.augment, a crop needs `pad`, and a flip has none")


@dataclass(frozen=True)
class DataSpec:
    train: str
    test: str = ""
    #: For IDX images whose labels' file cannot be told from their own name.
    train_labels: str = ""
    test_labels: str = ""
    label: Column | Annotated[tuple[Column, ...], Range(1, 1 << 16)] = ""
    #: Whether the targets are classes, for a loss of the user's own.
    classes: bool = False
    #: A table's columns that are not inputs.
    ignore: tuple[Column, ...] = ()
    scale: Annotated[float, Range(-3e38, 3e38)] = 1.0
    standardize: bool = False
    standardize_targets: bool = False
    #: Makes the files streams of tokens, of which this many predict the next one.
    context: Annotated[int, Range(1, 1 << 16)] | None = None
    vocabulary: Vocabulary = 0
    #: The share at a stream's end that is the test set, if no file is.
    holdout: Annotated[float, Range(0, 0.9)] = 0.1
    #: For a PyTorch data set, the function that makes a batch of a list of examples.
    collate: str = added("")
    workers: Annotated[int, Range(0, MAX_WORKERS)] = added(0)
    #: A share of the training set, or a file.
    validation: Annotated[float, Range(0, 0.9)] | str = added("")
    #: The column that is carried through to predictions.
    id: Column = added("")
    #: None to expect a header, but refuse one that looks like data.
    header: bool | None = added(None)
    #: Columns that are categories, whatever they look like.
    categories: tuple[Column, ...] = added(())
    #: More ways in which the table spells a gap.
    missing: tuple[str, ...] = added(())
    decimal: Literal["", ".", ","] = added("")
    #: Whether classes that differ only in letter case are distinct. None to go by their length.
    match_case: bool | None = added(None)
    #: With 1, a table is misread as the first release did it, so that a run of that release can go on.
    reader: Annotated[int, Range(1, 2)] = added(2)
    #: The height and width of a folder's pictures.
    size: Annotated[tuple[Annotated[int, Range(1, 4096)], ...], Range(2, 2)] = added(())
    augment: Annotated[tuple[Augmentation, ...], Range(0, 16)] = added(())

    @property
    def labels(self) -> tuple[str, ...]:
        given = self.label if isinstance(self.label, tuple) else (self.label,)
        return tuple(filter(None, map(str, given)))

    @property
    def has_held_out(self) -> bool:
        return bool(self.test or self.validation or (self.context and self.holdout))

    @property
    def validation_file(self) -> str:
        return self.validation if isinstance(self.validation, str) else ""

    @property
    def validation_share(self) -> float:
        return 0.0 if isinstance(self.validation, str) else self.validation

    def __post_init__(self) -> None:
        _require_function("data.collate", self.collate, "data.py:pad")
        if (self.collate or self.workers) and not names_function(self.train):
            raise BadValue("data.collate and data.workers are for a data set from a function")
        if not self.context and self.holdout != DataSpec.holdout:
            raise BadValue(
                "data.holdout is for text, which needs data.context; else name a file in data.test"
            )
        for key, other in (("test", self.test), ("validation", self.validation_file)):
            if other and names_function(other) != names_function(self.train):
                raise BadValue(f"data.train and data.{key} must both be files, or both be functions")
        if names_function(self.train) and (extra := changed_fields(self).keys() - _FOR_DATA_SETS):
            raise BadValue(f"data.{min(extra)} is for files; a data set's examples are taken as they are")


@dataclass(frozen=True)
class ModelSpec:
    loss: str
    layers: Annotated[tuple[dict[str, Any], ...], Range(0, 1000)] = ()
    freeze: tuple[str, ...] = ()
    #: A safetensors file to start from.
    weights: str = ""
    #: In place of layers, the function that builds a torch.nn.Module.
    torch: str = ""
    #: Whether to check on loading that a PyTorch model's loss adds up over shards.
    check: bool = added(True)
    #: Whether a PyTorch model runs in exact mode.
    exact: bool = added(False)
    #: What each class's examples count in the training loss.
    class_weights: Literal["balanced"] | dict[str, Annotated[float, Range(1e-9, 1e9)]] | None = added(None)

    def __post_init__(self) -> None:
        if bool(self.layers) == bool(self.torch):
            raise BadValue("a job needs either model.layers or model.torch")
        _require_function("model.torch", self.torch, "model.py:build")
        if self.exact and not self.torch:
            raise BadValue("model.exact is for model.torch; layers always have the same bits on every device")
        if not names_function(self.loss):
            object.__setattr__(self, "loss", choose(self.loss, (*_LOSSES, "model"), "model.loss"))
        if not self.torch and (self.loss not in _LOSSES or not self.check):
            raise BadValue(
                "a loss of your own needs model.torch" if self.check else "model.check needs model.torch"
            )
        if self.class_weights and self.loss != "cross_entropy":
            raise BadValue("model.class_weights needs the loss cross_entropy, with an output for each class")


@dataclass(frozen=True)
class OptimizerSpec:
    type: Literal["sgd", "adam", "adamw"] = "adam"
    lr: Annotated[float, Range(0, 3e38)] = 0.001
    momentum: Fraction = 0.0
    betas: Annotated[tuple[Fraction, ...], Range(2, 2)] = (0.9, 0.999)
    eps: Annotated[float, Range(1e-30, 1)] = 1e-8
    #: None for PyTorch's default: 0.01 for adamw, and else 0.
    weight_decay: Annotated[float, Range(0, 1e6)] | None = None
    #: The largest global norm of the gradients; 0 for any.
    clip: Annotated[float, Range(0, 3e38)] = 0.0
    warmup: Step = 0
    schedule: Literal["constant", "cosine", "linear", "step"] = "constant"
    #: Where the cosine or the line ends, or the length of each stair.
    decay_steps: Step = 0
    floor: Annotated[float, Range(0, 1)] = 0.0
    gamma: Annotated[float, Range(0, 1)] = 0.1
    #: Parameters without weight decay, named as in model.freeze. "vectors" stands for biases and gains.
    no_decay: tuple[str, ...] = added(())
    #: In place of all these but `clip`, a function that takes the module and makes a PyTorch optimiser.
    torch: str = added("")

    def __post_init__(self) -> None:
        _require_function("optimizer.torch", self.torch, "model.py:optimizer")
        if self.torch and (extra := changed_fields(self).keys() - {"torch", "clip"}):
            raise BadValue(f"optimizer.{min(extra)} is for the built-in optimisers; set it in {self.torch}")
        if self.momentum and self.type != "sgd":
            raise BadValue("optimizer.momentum is for sgd; adam has `betas`")
        if self.type == "sgd" and (self.betas, self.eps) != (OptimizerSpec.betas, OptimizerSpec.eps):
            raise BadValue("optimizer.betas and optimizer.eps are not for sgd")
        for key, schedules in (
            ("floor", "cosine or linear"),
            ("gamma", "step"),
            ("decay_steps", "cosine, linear or step"),
        ):
            if getattr(self, key) != getattr(OptimizerSpec, key) and self.schedule not in schedules:
                raise BadValue(f"optimizer.{key} needs optimizer.schedule to be {schedules}")
        if self.schedule == "step" and not self.decay_steps:
            raise BadValue(
                "the schedule step needs optimizer.decay_steps: how often gamma multiplies the rate"
            )


@dataclass(frozen=True)
class ValidationSpec:
    #: Steps; by default, those of an epoch.
    every: Annotated[int, Range(1, 1 << 50)] | None = None
    metric: Metric = "loss"
    #: Training stops after so many validations with no gain.
    patience: Annotated[int, Range(1, 1 << 30)] | None = None


@dataclass(frozen=True)
class Job:
    data: DataSpec
    model: ModelSpec
    optimizer: OptimizerSpec = field(default_factory=OptimizerSpec)
    seed: int = 0
    steps: Step | None = None
    batch: Annotated[int, Range(1, 1 << 24)] = 256
    shards: Shards = DEFAULT_SHARDS
    #: In place of steps.
    epochs: Annotated[int, Range(1, 1 << 30)] | None = added(None)
    drop_last: bool = added(False)
    #: Of products and convolutions.
    precision: Precision = added("fp32")
    validation: ValidationSpec = added(ValidationSpec())

    def __post_init__(self) -> None:
        if self.validation != ValidationSpec() and not self.data.validation:
            raise BadValue("[validation] needs data.validation: a share of the training set, or a file")
        if self.data.context and (self.model.class_weights or self.data.augment):
            raise BadValue("model.class_weights and data.augment are not for a language model")
        if self.is_classifier and len(self.data.labels) > 1:
            raise BadValue("a classifier has one column in data.label; only a regression has several")
        if self.precision != "fp32" and self.model.torch and not self.model.exact:
            raise BadValue(f"for model.torch, the precision {self.precision} needs model.exact = true")
        if self.epochs and self.steps is not None:
            raise BadValue("give `steps` or `epochs`, and not both")
        if (schedule := self.optimizer.schedule) in _DECAYING and not (
            self.optimizer.decay_steps or self.steps or self.epochs
        ):
            raise BadValue(f"the schedule {schedule} needs `steps`, `epochs` or optimizer.decay_steps")
        if self.optimizer.torch and not self.model.torch:
            raise BadValue("optimizer.torch needs model.torch")
        if self.data.context and self.model.loss in _LOSSES[1:]:
            raise BadValue("data.context makes a language model, whose loss is cross_entropy")
        if self.data.classes and self.model.loss in _LOSSES[1:]:
            raise BadValue(f"data.classes does not go with {self.model.loss}, which compares numbers")
        if self.data.standardize_targets and (
            self.is_classifier or self.data.context or self.model.loss in ("bce", "bce_with_logits")
        ):
            raise BadValue("data.standardize_targets is for regression, not for classes or probabilities")
        if names_function(self.data.train) and not self.model.torch:
            raise BadValue("a data set from a function needs model.torch")

    @property
    def is_classifier(self) -> bool:
        return self.data.classes or self.model.loss == "cross_entropy"

    @property
    def exact(self) -> str:
        """The precision of a PyTorch model's exact mode, or empty without that mode."""
        return self.precision if self.model.exact else ""

    @property
    def decay_steps(self) -> int:
        """A cosine or linear schedule's are by default the job's steps."""
        return self.optimizer.decay_steps or (self.steps or 0) * (self.optimizer.schedule in _DECAYING)

    def in_steps(self, examples: int) -> "Job":
        """The same job, with `epochs` over so many examples turned into `steps`."""
        steps = epoch_steps(examples, self.batch, self.drop_last)
        return replace(self, steps=self.epochs * steps, epochs=None) if self.epochs else self

    def caution(self, steps: int | None) -> str:
        """A warning, if a run of so many steps, or of no end, would outlast its schedule."""
        spec, length = self.optimizer, self.optimizer.decay_steps or self.steps or 0
        if spec.schedule in _DECAYING and not spec.floor:
            end = max(length, spec.warmup + 1)
        elif spec.schedule == "step" and not spec.gamma:
            end = max(length, spec.warmup)
        else:
            return ""
        if steps is not None and steps <= end:
            return ""
        return (
            f"the {spec.schedule} schedule is at rate 0 after {end} steps, so later steps learn nothing. "
            "To train on, start a new run from these weights with model.weights"
        )


def read_job_text(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_JOB_BYTES + 1)
    except OSError as error:
        raise BadValue(f"cannot read the job file {path}: {error.strerror}") from error


def read_job(path: Path, text: bytes | None = None) -> Job:
    """`text` stands for the file's contents."""
    tables = read_tables(path, read_job_text(path) if text is None else text)
    try:
        return parse(Job, tables)
    except BadValue as error:
        raise BadValue(f"{path}: {error}") from error


def read_tables(path: Path, text: bytes) -> dict[str, Any]:
    if len(text) > MAX_JOB_BYTES:
        raise BadValue(f"{path}: a job file may have at most {MAX_JOB_BYTES} bytes")
    try:
        return tomllib.loads(text.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise BadValue(f"{path} is not a TOML file in UTF-8: {error}") from error
