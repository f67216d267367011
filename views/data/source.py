"""What each kind of data file offers."""

from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from mesh.views.data.arrays import Array
from mesh.views.spec.features import Features
from mesh.views.spec.job import DataSpec

#: What a file is read for. Each but the last is a key of [data].
Role = Literal["train", "validation", "test", "predict"]


class Words(NamedTuple):
    """The different labels as text, and each example's place among them."""

    spellings: list[str]
    codes: Array


class Source(Protocol):
    """Its examples are numbered from 0. Arguments called `rows` have such numbers, in rising order."""

    path: Path
    count: int

    def describe(self, features: Features, spec: DataSpec) -> Features:
        """For a training set, before all else: add what it takes to read other files of its kind."""

    def words(self, features: Features) -> tuple[Array, Words]:
        """The rows that have a class, and those classes."""

    def targets(self, features: Features) -> tuple[Array, Array]:
        """The rows that have numbers as targets, and those in float32."""

    def learn(self, features: Features, spec: DataSpec, rows: Array) -> Features:
        """Add the shape of the inputs, and how they are encoded, from these rows alone."""

    def inputs(self, features: Features, rows: Array) -> Array:
        """One flat example a row, as uint8 or float32."""

    def ids(self, features: Features) -> tuple[str, list[str]] | None:
        """A column that names the examples: its title, and its cells."""
