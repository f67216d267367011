"""Turn untrusted plain values into typed dataclasses, and back."""

import dataclasses
import difflib
import math
import reprlib
import types
import typing
from collections.abc import Collection, Iterable
from enum import Enum
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from mesh.errors import BadValue

T = TypeVar("T")

_NOUNS = {int: "a whole number", float: "a number", str: "text", bytes: "bytes", bool: "true or false"}


@dataclasses.dataclass(frozen=True)
class Range:
    """Inclusive bounds on a number, or on the length of text or a list."""

    low: float
    high: float


_U64 = Range(0, 2**64 - 1)


def parse(kind: type[T], value: object, where: str = "") -> T:
    """Build `kind` from `value`, or raise BadValue naming the path of the first fault.

    An `int` without a Range is unsigned and fits 64 bits. A `float` is finite.
    """
    return typing.cast(T, _parse(kind, value, where, None))


def added(default: T) -> T:
    """The default of a field that an earlier release lacks.

    `plain` leaves the field out while it has that value. So earlier readers go on reading the record, and
    refuse by name only one that makes use of the field.
    """
    return dataclasses.field(default=default, metadata={"added": True})


def plain(value: Any) -> Any:
    """The inverse of `parse`: nested dicts, lists and scalars."""
    if dataclasses.is_dataclass(value):
        items = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {_key(f): plain(item) for f, item in items if not (f.metadata and item == f.default)}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.value if isinstance(value, Enum) else value


def changed_fields(record: Any) -> dict[str, Any]:
    """A dataclass's plain fields without those at their default, so that adding a field changes nothing."""
    defaults = {_key(field): plain(field.default) for field in dataclasses.fields(record)}
    return {name: value for name, value in plain(record).items() if value != defaults[name]}


def choose(word: object, choices: Collection[str], where: str) -> str:
    """The choice that a word names, in any letter case."""
    if not isinstance(word, str) or word.lower() not in choices:
        raise BadValue(f"{where} cannot be {reprlib.repr(word)}; {suggest(word, choices)}")
    return word.lower()


def suggest(word: object, choices: Iterable[str], lead: str = "expected one of") -> str:
    """The end of a message about an unknown word."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(str(word)[:100].lower(), known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"{lead} {', '.join(known[:30])}"


def _parse(kind: Any, value: object, where: str, bounds: Range | None) -> Any:
    if kind in _NOUNS:
        return _scalar(kind, value, where, bounds)
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin is Annotated:
        return _parse(arguments[0], value, where, arguments[1])
    if origin in (types.UnionType, typing.Union):
        return _union(arguments, value, where, bounds)
    if origin is Literal:
        return choose(value, arguments, where)
    if origin is tuple:
        if not isinstance(value, list | tuple):
            raise _wrong(where, "a list", value)
        _check(len(value), bounds, f"the length of {where}")
        return tuple(_parse(arguments[0], item, f"{where}[{i}]", None) for i, item in enumerate(value))
    if origin is None and issubclass(kind, Enum):
        for member in kind:
            if type(value) is type(member.value) and value == member.value:
                return member
        raise BadValue(f"{where} cannot be {reprlib.repr(value)}")
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise _wrong(where, "a table", value)
    prefix = f"{where}." if where else ""
    if origin is dict:
        return {key: _parse(arguments[1], item, prefix + key, None) for key, item in value.items()}
    return _record(kind, value, prefix)


def _union(kinds: tuple[Any, ...], value: object, where: str, bounds: Range | None) -> Any:
    """The first kind that fits."""
    if value is None and types.NoneType in kinds:
        return None
    faults = []
    for kind in (kind for kind in kinds if kind is not types.NoneType):
        try:
            return _parse(kind, value, where, bounds)
        except BadValue as error:
            faults.append(str(error))
    raise BadValue("; or ".join(faults))


def _record(kind: Any, value: dict[str, object], prefix: str) -> Any:
    names, hints, required = _fields(kind)
    for key in value:
        if key not in hints:
            raise BadValue(f"unknown key {(prefix + key)[:100]!r}; {suggest(key, hints)}")
    for key in required:
        if key not in value:
            raise BadValue(f"{prefix}{key} is missing")
    return kind(**{names[key]: _parse(hints[key], item, prefix + key, None) for key, item in value.items()})


@cache
def _fields(kind: Any) -> tuple[dict[str, str], dict[str, Any], list[str]]:
    hints = typing.get_type_hints(kind, include_extras=True)
    fields = dataclasses.fields(kind)
    required = [_key(f) for f in fields if f.default is f.default_factory is dataclasses.MISSING]
    return {_key(f): f.name for f in fields}, {_key(f): hints[f.name] for f in fields}, required


def _key(field: "dataclasses.Field[Any]") -> str:
    """A field whose key is a Python keyword ends in an underscore."""
    return field.name.removesuffix("_")


def _scalar(kind: type, value: Any, where: str, bounds: Range | None) -> Any:
    if kind is float and type(value) is int and abs(value) < 2**64:
        value = float(value)
    if type(value) is not kind:
        raise _wrong(where, _NOUNS[kind], value)
    if isinstance(value, str | bytes):
        _check(len(value), bounds, f"the length of {where}")
    elif isinstance(value, float) and not math.isfinite(value):
        raise _wrong(where, "finite", value)
    elif isinstance(value, int | float):
        _check(value, bounds or (_U64 if kind is int else None), where)
    return value


def _check(number: float, bounds: Range | None, where: str) -> None:
    if bounds and number < bounds.low:
        raise _wrong(where, f"at least {bounds.low}", number)
    if bounds and number > bounds.high:
        raise _wrong(where, f"at most {bounds.high}", number)


def _wrong(where: str, expected: str, value: object) -> BadValue:
    return BadValue(f"{where or 'the value'} must be {expected}, not {reprlib.repr(value)}")
