"""Read a job file."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from mesh.errors import BadValue
from mesh.limits import Shards, Step
from mesh.schema import Range, parse
from mesh.views.features import Vocabulary

MAX_JOB_BYTES = 1 << 20
_DEFAULT_SHARDS = 4

Fraction = Annotated[float, Range(0, 0.999999)]


@dataclass(frozen=True)
class DataSpec:
    train: str
    test: str = ""
    #: For IDX images whose labels' file cannot be told from their own name.
    train_labels: str = ""
    test_labels: str = ""
    label: str = ""
    #: A table's columns that are not inputs.
    ignore: tuple[str, ...] = ()
    scale: Annotated[float, Range(-3e38, 3e38)] = 1.0
    standardize: bool = False
    #: Makes the files streams of tokens, of which this many predict the next one.
    context: Annotated[int, Range(1, 1 << 16)] | None = None
    vocabulary: Vocabulary = 0
    #: The share at a stream's end that is the test set, if no file is.
    holdout: Annotated[float, Range(0, 0.9)] = 0.1

    def __post_init__(self) -> None:
        if not self.context and self.holdout != DataSpec.holdout:
            raise BadValue(
                "data.holdout is for text, which needs data.context; else name a file in data.test"
            )


@dataclass(frozen=True)
class ModelSpec:
    loss: Literal["cross_entropy", "mse", "mae", "bce", "bce_with_logits"]
    layers: Annotated[tuple[dict[str, Any], ...], Range(1, 1000)]
    freeze: tuple[str, ...] = ()
    #: A safetensors file to start from.
    weights: str = ""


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
    schedule: Literal["constant", "cosine", "step"] = "constant"
    #: Where the cosine ends, or the length of each stair.
    decay_steps: Step = 0
    floor: Annotated[float, Range(0, 1)] = 0.0
    gamma: Annotated[float, Range(0, 1)] = 0.1

    def __post_init__(self) -> None:
        if self.momentum and self.type != "sgd":
            raise BadValue("optimizer.momentum is for sgd; adam has `betas`")
        if self.type == "sgd" and (self.betas, self.eps) != (OptimizerSpec.betas, OptimizerSpec.eps):
            raise BadValue("optimizer.betas and optimizer.eps are not for sgd")
        for key, schedules in (("floor", "cosine"), ("gamma", "step"), ("decay_steps", "cosine or step")):
            if getattr(self, key) != getattr(OptimizerSpec, key) and self.schedule not in schedules:
                raise BadValue(f"optimizer.{key} needs optimizer.schedule to be {schedules}")
        if self.schedule == "step" and not self.decay_steps:
            raise BadValue(
                "the schedule step needs optimizer.decay_steps: how often gamma multiplies the rate"
            )


@dataclass(frozen=True)
class Job:
    data: DataSpec
    model: ModelSpec
    optimizer: OptimizerSpec = field(default_factory=OptimizerSpec)
    seed: int = 0
    steps: Step | None = None
    batch: Annotated[int, Range(1, 1 << 24)] = 256
    shards: Shards = _DEFAULT_SHARDS

    def __post_init__(self) -> None:
        if self.optimizer.schedule == "cosine" and not (self.optimizer.decay_steps or self.steps):
            raise BadValue("the schedule cosine needs `steps`, or optimizer.decay_steps")
        if self.data.context and self.model.loss != "cross_entropy":
            raise BadValue("data.context makes a language model, whose loss is cross_entropy")


def read_job(path: Path) -> Job:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_JOB_BYTES + 1)
        if len(raw) > MAX_JOB_BYTES:
            raise BadValue(f"a job file may have at most {MAX_JOB_BYTES} bytes")
        return parse(Job, tomllib.loads(raw.decode("utf-8-sig")))
    except OSError as error:
        raise BadValue(f"cannot read the job file {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise BadValue(f"{path} is not a TOML file in UTF-8: {error}") from error
    except BadValue as error:
        raise BadValue(f"{path}: {error}") from error
