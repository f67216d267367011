"""The table of the operators that exact mode covers."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

SINGLE = frozenset({torch.float32})
IEEE = SINGLE | {torch.float64}


class Way(Enum):
    #: PyTorch's own operator runs, because IEEE 754 fixes its result.
    NATIVE = auto()
    #: The function runs outside the mode. It launches our kernels, and may use only NATIVE operators.
    KERNEL = auto()
    #: As KERNEL, but the function may return a formula and its operands, which can so be run in place.
    FORMULA = auto()
    #: The function runs inside the mode, so whatever it uses is exact.
    COMPOSED = auto()
    #: As COMPOSED, but above autograd, for an operator that PyTorch would expand differently by device.
    COMPOSITE = auto()


class Integers(Enum):
    """What happens to a call that has no float in it."""

    REFUSED = auto()
    NATIVE = auto()
    OURS = auto()


@dataclass(frozen=True, eq=False)
class Rule:
    """`run` takes the operator's arguments, and may return NotImplemented to leave a call to PyTorch."""

    way: Way
    run: Callable[..., Any]
    #: The types of floats that it covers; None for all, and complex numbers too.
    floats: frozenset[torch.dtype] | None
    integers: Integers


#: By ATen's name. Forms that work in place, take `out` or go through lists follow from these.
RULES: dict[str, Rule] = {}


def covers(
    names: str,
    way: Way,
    integers: Integers = Integers.REFUSED,
    floats: frozenset[torch.dtype] | None = SINGLE,
) -> Callable[[Function], Function]:
    def declare(function: Function) -> Function:
        for name in names.split():
            assert name not in RULES, name
            RULES[name] = Rule(way, function, floats, integers)
        return function

    return declare


def require(condition: object, message: str) -> None:
    """For arguments that PyTorch would refuse too, and so with its kind of error."""
    if not condition:
        raise RuntimeError(message)
