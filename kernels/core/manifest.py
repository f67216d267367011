"""What each kernel declares about itself, and the check of every launch against that."""

import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from mesh.kernels import LaunchError, Refusal
from mesh.kernels.core.jit import ELEMENTS, Bytes, Const, blocks
from mesh.kernels.core.tensor import Tensor

Argument = Tensor | int | float | None

THREADS = 256
_MAX_GRID = 2**31 - 1
_C_TYPES = {kind: f"{element.c_name}*" for kind, element in ELEMENTS.items()} | {int: "i64", float: "float"}

#: Every kernel that has been imported, by name.
KERNELS: dict[str, "Kernel"] = {}


def _blocks_of_threads(items: int, each: int = THREADS) -> int:
    return blocks(items, each)


def strided_extent(name: str) -> str:
    """The formula for a tensor of four axes, with lengths n0 to n3 and strides NAME0 to NAME3."""
    return "1" + "".join(f" + (n{axis} - 1) * {name}{axis}" for axis in range(4))


@dataclass(frozen=True, eq=False)
class Kernel:
    """A Python function, and its twin of the same name in the .cu file beside it.

    The grid, the block and the extents are formulas of the scalar arguments and the tuning. An extent
    counts elements, or for Bytes, bytes.
    """

    function: Callable[..., None]
    grid: str
    reads: Mapping[str, str]
    writes: Mapping[str, str]
    block: str = str(THREADS)
    #: How many blocks must fit a multiprocessor at once.
    resident: str = "1"
    optional: tuple[str, ...] = ()
    #: Tensors whose strides are arguments. All others must be dense.
    strided: tuple[str, ...] = ()
    #: Whether a tensor that is written may also be given as one that is read.
    in_place: bool = False
    #: The values that each Const may take.
    constants: Mapping[str, Sequence[int]] = field(default_factory=dict)
    #: Named tuples of template arguments for the CUDA twin alone. It gives the CPU's bits under each.
    tunings: Sequence[Any] = ((),)
    #: Whether the CUDA twin picks its instructions by GENERATION.
    tensor_cores: bool = False
    #: The bytes of dynamic shared memory that its path for Hopper takes.
    hopper_shared: str = "0"
    #: The threads that it has there beyond `block`.
    hopper_helpers: int = 0
    #: Whether its blocks go through the grid in a loop, so that only those that fit at once are launched.
    persistent: bool = False
    #: Gives the CUDA source that comes before the twin's file, for a tuning.
    preamble: Callable[[Any], str] = lambda _tuning: ""
    #: The name that `mesh kernels` lists, where that is not the file's and the function's.
    listed_as: str = ""

    @cached_property
    def name(self) -> str:
        return self.listed_as or f"{self.twin_file.stem}.{self.twin_name}"

    @property
    def twin_file(self) -> Path:
        return Path(self.function.__code__.co_filename).with_suffix(".cu")

    @property
    def twin_name(self) -> str:
        return self.function.__name__.lstrip("_")

    @cached_property
    def parameters(self) -> dict[str, Any]:
        """After the team, which only the CPU twin has."""
        _, *parameters = inspect.signature(self.function).parameters.values()
        return {parameter.name: parameter.annotation for parameter in parameters}

    @cached_property
    def layout(self) -> dict[str, str]:
        """The C type of each argument of the CUDA entry point. What is not written is const."""
        return {
            name: "const " * (name in self.reads) + _C_TYPES[kind]
            for name, kind in self.parameters.items()
            if kind is not Const
        }

    @cached_property
    def word_format(self) -> str:
        """For `struct`, to give each argument a 64-bit word."""
        return "".join("f4x" if kind is float else "q" for kind in self.parameters.values())

    def __call__(self, *arguments: Argument, tuning: Any = ()) -> "Launch":
        if len(arguments) != len(self.parameters):
            raise LaunchError(Refusal.ARGUMENT, f"{self.name} takes {len(self.parameters)} arguments")
        return Launch(self, dict(zip(self.parameters, arguments, strict=True)), tuning)

    def variants(self) -> Iterator["Variant"]:
        values = [self.constants[name] for name, kind in self.parameters.items() if kind is Const]
        for constants, tuning in itertools.product(itertools.product(*values), self.tunings):
            yield Variant(self, tuple(map(int, constants)), tuning)


def kernel(grid: str, **manifest: Any) -> Callable[[Callable[..., None]], Kernel]:
    def declare(function: Callable[..., None]) -> Kernel:
        declared = Kernel(function, grid, **{"reads": {}, **manifest})
        # Both caches of compiled code go by the name.
        if (first := KERNELS.setdefault(declared.name, declared)) is not declared:
            raise ValueError(f"{first.function.__module__} already has a kernel named {declared.name}")
        return declared

    return declare


@dataclass(frozen=True)
class Variant:
    """One compiled form of a kernel."""

    kernel: Kernel
    constants: tuple[int, ...]
    tuning: Any

    @property
    def name(self) -> str:
        return self.kernel.name + self.template_arguments

    @property
    def template_arguments(self) -> str:
        return f"<{', '.join(map(str, self.settings.values()))}>" if self.settings else ""

    @cached_property
    def settings(self) -> dict[str, int]:
        """The constants and the tuning, by name."""
        names = [name for name, kind in self.kernel.parameters.items() if kind is Const]
        names += self.tuning._fields if self.tuning else ()
        return dict(zip(names, map(int, (*self.constants, *self.tuning)), strict=True))

    def evaluate(self, formula: str, scalars: Mapping[str, object] | None = None) -> int:
        names = {**self.settings, **(scalars or {})}
        return int(eval(_compiled(formula), {"__builtins__": {"blocks": _blocks_of_threads}}, names))


@cache
def _compiled(formula: str) -> Any:
    return compile(formula, "<manifest>", "eval")


@dataclass(frozen=True)
class Access:
    """The bytes of one tensor that a launch may touch."""

    name: str
    tensor: Tensor
    size: int
    is_write: bool


class Launch:
    """One call of a kernel. Making it raises LaunchError if it breaks the manifest."""

    def __init__(self, kernel: Kernel, arguments: dict[str, Argument], tuning: Any) -> None:
        self.kernel, self.arguments = kernel, arguments
        #: The arguments that are not tensors, by name.
        self.scalars: dict[str, Any] = {
            name: self._scalar(name, kind)
            for name, kind in kernel.parameters.items()
            if kind in (int, float, Const)
        }
        if tuning not in kernel.tunings:
            raise self._refusal(Refusal.ARGUMENT, f"it has no tuning {tuning}")
        constants = tuple(self.scalars[name] for name, kind in kernel.parameters.items() if kind is Const)
        self.variant = Variant(kernel, constants, tuning)
        self.accesses = [
            self._access(name)
            for name, value in arguments.items()
            if name not in self.scalars and not (value is None and name in kernel.optional)
        ]
        self._check_overlap()
        self.grid = self.variant.evaluate(kernel.grid, self.scalars)
        if not 0 < self.grid <= _MAX_GRID:
            raise self._refusal(Refusal.GRID, f"its grid would have {self.grid:,} blocks")

    def amend(self, **changes: Argument) -> "Launch":
        return Launch(self.kernel, self.arguments | changes, self.variant.tuning)

    def values(self) -> dict[str, int | float]:
        """Each argument as the kernel gets it: a tensor is its address, and an absent one is 0."""
        return {
            name: value.address if isinstance(value, Tensor) else self.scalars.get(name, 0)
            for name, value in self.arguments.items()
        }

    def require_device(self, device: str) -> None:
        for access in self.accesses:
            if access.tensor.memory.device != device:
                raise self._refusal(
                    Refusal.DEVICE, f"{access.name} is not in the memory of the {device} tier"
                )

    def _scalar(self, name: str, kind: Any) -> int | float:
        value: Any = self.arguments[name]
        try:
            number = float(value) if kind is float else operator.index(value)
        except TypeError:
            raise self._refusal(Refusal.ARGUMENT, f"{name} cannot be a {type(value).__name__}") from None
        allowed = self.kernel.constants[name] if kind is Const else range(-(2**63), 2**63)
        if kind is not float and int(number) not in allowed:
            raise self._refusal(Refusal.ARGUMENT, f"{name} cannot be {number}")
        return number if kind is float else int(number)

    def _access(self, name: str) -> Access:
        kernel, tensor, kind = self.kernel, self.arguments[name], self.kernel.parameters[name]
        if not isinstance(tensor, Tensor) or (kind is not Bytes and tensor.dtype != ELEMENTS[kind].dtype):
            raise self._refusal(Refusal.ARGUMENT, f"{name} must be a tensor of {kind.__name__}")
        if name not in kernel.strided and not tensor.is_dense:
            raise self._refusal(Refusal.LAYOUT, f"{name} must be dense, but has strides {tensor.strides}")
        item = tensor.dtype.itemsize
        formula = kernel.writes.get(name) or kernel.reads[name]
        size = self.variant.evaluate(formula, self.scalars) * (1 if kind is Bytes else item)
        room = min(tensor.extent * item, tensor.memory.size - tensor.offset * item)
        if not 0 <= size <= room or tensor.offset < 0:
            raise self._refusal(
                Refusal.EXTENT, f"it would touch {size:,} bytes of {name}, which has {room:,}"
            )
        return Access(name, tensor, size, name in kernel.writes)

    def _check_overlap(self) -> None:
        for one, other in itertools.permutations(self.accesses, 2):
            if one.is_write and one.tensor.memory is other.tensor.memory:
                gap = other.tensor.address - one.tensor.address
                if -other.size < gap < one.size and not (self.kernel.in_place and gap == 0):
                    raise self._refusal(Refusal.OVERLAP, f"{one.name} overlaps {other.name}")

    def _refusal(self, code: Refusal, cause: str) -> LaunchError:
        return LaunchError(code, f"{self.kernel.name}: {cause}")
