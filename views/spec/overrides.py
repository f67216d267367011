"""Apply `--set KEY=VALUE` to a job file's text."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from mesh.errors import BadValue
from mesh.views.spec.job import read_tables

_LENGTHS = {"steps": "epochs", "epochs": "steps"}


def override(path: Path, text: bytes, settings: Sequence[str]) -> bytes:
    """A value is TOML, or else text. A number in a key picks from a list, as in model.layers[0].units."""
    if not settings:
        return text
    job = read_tables(path, text)
    for setting in settings:
        key, is_pair, value = (part.strip() for part in setting.partition("="))
        if not (is_pair and (names := re.findall(r"[^.\[\]]+", key))):
            raise BadValue(f"--set takes KEY=VALUE, such as optimizer.lr=0.01; not {setting[:60]!r}")
        if len(names) > 32:
            raise BadValue(f"--set {key[:60]}: no key lies so deep")
        job.pop(_LENGTHS.get(key, ""), None)
        _assign(job, names, _value(value), key)
    return tomli_w.dumps(job).encode(errors="replace")


def _value(text: str) -> Any:
    try:
        (value,) = tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}").values()
    except (ValueError, RecursionError):
        # TOML has no .01, which a shell user may well type.
        return float(text) if re.fullmatch(r"-?\.\d+(e-?\d+)?", text) else text
    return value


def _assign(owner: Any, names: list[str], value: Any, key: str) -> None:
    name, *rest = names
    if isinstance(owner, list) and name.isdecimal() and int(name[:9]) < len(owner):
        place: Any = int(name)
    elif isinstance(owner, dict):
        owner.setdefault(place := name, {})
    else:
        raise BadValue(f"--set {key[:60]}: the job has nothing at {name[:60]!r}")
    if rest:
        _assign(owner[place], rest, value, key)
    else:
        owner[place] = value
