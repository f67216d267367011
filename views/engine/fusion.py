"""Drop launches whose work the ones before them can do on the way. No bits change."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from mesh.kernels.basic.tree_reduce import is_copy
from mesh.kernels.core.manifest import Launch
from mesh.kernels.core.tensor import Memory, Tensor
from mesh.kernels.fixed16.bricks import is_quantizing, joined
from mesh.kernels.nn.activations import Curve, activate, derivative


def fuse(launches: Sequence[Launch], kept: Collection[Memory]) -> list[Launch]:
    """A relu or its derivative joins the products that feed it. Reducing one part is left to its writer."""
    result: dict[int, Launch] = dict(enumerate(launches))
    readers: defaultdict[Memory, int] = defaultdict(int)
    writers: defaultdict[Memory, list[tuple[int, str]]] = defaultdict(list)
    for launch in launches:
        for access in launch.accesses:
            readers[access.tensor.memory] += not access.is_write
    for index, launch in enumerate(launches):
        source, target, finish = _as_finish(launch)
        memory = source.memory if source else None
        if (
            source
            and memory
            and not memory.device
            and memory not in kept
            and readers[memory] == 1
            and source.size * source.dtype.itemsize == memory.size
            and (not finish or all(_is_bare_product(result[place]) for place, _ in writers[memory]))
        ):
            del result[index]
            for place, name in writers[memory]:
                old = result[place].arguments[name]
                changes = {key: _moved(old, new) for key, new in {name: target, **finish}.items()}
                result[place] = result[place].amend(**changes)
            writers[target.memory] += writers[memory]
            continue
        for access in launch.accesses:
            if access.is_write:
                writers[access.tensor.memory].append((index, access.name))
    return list(result.values())


def quantizing_once(launches: Sequence[Launch]) -> list[Launch]:
    """The bricks of a matrix's transpose, which a weight's gradient needs, are made along with its own."""
    result: list[Launch] = []
    # Where each memory was first quantised since it was last written.
    places: dict[Memory, int] = {}
    for launch in launches:
        if is_quantizing(launch):
            place = places.setdefault(launch.accesses[0].tensor.memory, len(result))
            is_second = place < len(result) and is_quantizing(result[place])
            if is_second and (both := joined(result[place], launch)):
                result[place] = both
                continue
        for access in launch.accesses:
            if access.is_write:
                places.pop(access.tensor.memory, None)
        result.append(launch)
    return result


def _as_finish(launch: Launch) -> tuple[Tensor | None, Any, dict[str, Any]]:
    """What a launch reads and writes, and the arguments with which a product would do the same."""
    arguments: dict[str, Any] = launch.arguments
    if launch.kernel is activate and arguments["curve"] == Curve.RELU:
        return arguments["x"], arguments["y"], {"rectify": True}
    if launch.kernel is derivative and arguments["curve"] == Curve.RELU:
        return arguments["g"], arguments["out"], {"gate": arguments["at"]}
    if is_copy(launch):
        return arguments["parts"], arguments["out"], {}
    return None, None, {}


def _is_bare_product(launch: Launch) -> bool:
    return "gate" in launch.arguments and not (launch.arguments["gate"] or launch.arguments["rectify"])


def _moved(view: Any, base: Any) -> Any:
    """The same view of the buffer that starts at `base`."""
    if not isinstance(base, Tensor):
        return base
    return replace(view, memory=base.memory, offset=base.offset + view.offset)
