"""Read a job file."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from mesh.errors import BadValue
from mesh.limits import Shards, Step
from mesh.schema import Range, parse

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


@dataclass(frozen=True)
class ModelSpec:
    loss: Literal["cross_entropy", "mse"]
    layers: Annotated[tuple[dict[str, Any], ...], Range(1, 1000)]


@dataclass(frozen=True)
class OptimizerSpec:
    type: Literal["sgd", "adam"] = "adam"
    lr: Annotated[float, Range(0, 3e38)] = 0.001
    momentum: Fraction = 0.0
    betas: Annotated[tuple[Fraction, ...], Range(2, 2)] = (0.9, 0.999)
    eps: Annotated[float, Range(1e-30, 1)] = 1e-8

    def __post_init__(self) -> None:
        if self.momentum and self.type != "sgd":
            raise BadValue("optimizer.momentum is for sgd; adam has `betas`")
        if self.type == "sgd" and (self.betas, self.eps) != (OptimizerSpec.betas, OptimizerSpec.eps):
            raise BadValue("optimizer.betas and optimizer.eps are not for sgd")


@dataclass(frozen=True)
class Job:
    data: DataSpec
    model: ModelSpec
    optimizer: OptimizerSpec = field(default_factory=OptimizerSpec)
    seed: int = 0
    steps: Step | None = None
    batch: Annotated[int, Range(1, 1 << 24)] = 256
    shards: Shards = _DEFAULT_SHARDS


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
