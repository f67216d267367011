"""Turn a job's list of layers into layers: expand repeats, give names, and resolve each `from`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

from mesh.errors import BadValue
from mesh.schema import Range, choose, parse, suggest
from mesh.views.layers import LAYERS
from mesh.views.layers.base import Layer

#: In `from`, the input of the model, or of the repeated block.
INPUT = "input"
MAX_LAYERS = 4096
_MAX_NESTING = 4


class Placed(NamedTuple):
    layer: Layer
    type: str
    #: Its place in the job file, for messages.
    where: str
    #: The layer whose output it takes, if `from` names one in place of the layer before it.
    source: str = ""


@dataclass(frozen=True)
class _Repeat:
    name: str
    times: Annotated[int, Range(1, MAX_LAYERS)]
    layers: Annotated[tuple[dict[str, Any], ...], Range(1, MAX_LAYERS)]


def expand(tables: Sequence[dict[str, Any]]) -> list[Placed]:
    """Inside the repeat r, layer i of turn t is named r.t.i, as in a nested torch.nn.Sequential."""
    result: list[Placed] = []
    names = {INPUT}
    for placed in _expand(tables, "model.layers", "", {INPUT: INPUT}, 0):
        if placed.layer.name in names:
            raise BadValue(f"{placed.where}: the name {placed.layer.name!r} is taken")
        if len(result) == MAX_LAYERS:
            raise BadValue(f"a model may have at most {MAX_LAYERS} layers")
        names.add(placed.layer.name)
        result.append(placed)
    used = {placed.source or getattr(placed.layer, "from_", "") for placed in result}
    for placed, following in pairwise(result):
        if following.source and placed.layer.name not in used:
            raise BadValue(f"{placed.where}: nothing takes its output; name it in the `from` of a later add")
    return result


def _expand(
    tables: Sequence[dict[str, Any]], path: str, prefix: str, visible: dict[str, str], nesting: int
) -> Iterator[Placed]:
    """`visible` leads from what `from` may say to full names."""
    latest = visible[INPUT]
    for index, table in enumerate(tables):
        where, keys = f"{path}[{index}]", {"name": str(index), **table}
        if "type" not in keys:
            raise BadValue(f"{where}.type is missing")
        kind, name = choose(keys.pop("type"), [*LAYERS, "repeat"], f"{where}.type"), keys["name"]
        keys["name"] = prefix + parse(str, name, f"{where}.name")
        if "from" in keys and kind != "repeat":
            if (source := str(keys["from"])) not in visible:
                raise BadValue(
                    f"{where}.from names no earlier layer: {source[:60]!r}; {suggest(source, visible)}"
                )
            keys["from"] = visible[source]
        if kind != "repeat":
            branch = "" if kind in ("add", "cat") else keys.pop("from", "")
            yield Placed(parse(LAYERS[kind], keys, where), kind, f"{where} ({kind})", branch)
            latest = keys["name"]
        elif nesting == _MAX_NESTING:
            raise BadValue(f"{where}: repeats may lie at most {_MAX_NESTING} deep")
        else:
            repeat = parse(_Repeat, keys, where)
            for turn in range(repeat.times):
                inner = f"{repeat.name}.{turn}.", visible | {INPUT: latest}, nesting + 1
                for placed in _expand(repeat.layers, f"{where}.layers", *inner):
                    latest = placed.layer.name
                    yield placed
        visible[str(index)] = visible[name] = latest
