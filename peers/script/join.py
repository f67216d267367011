"""`join`: the loop that makes a script a peer."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Literal

from mesh.errors import BadValue, MeshError
from mesh.peers import logs
from mesh.peers.node.embedded import steps as due_steps
from mesh.peers.script.leaving import was_left_by_break
from mesh.peers.script.place import exit_at_once, init, report_failures
from mesh.peers.script.reader import read_run, report
from mesh.peers.script.session import Session, running_script
from mesh.schema import parse
from mesh.views.pytorch.loop.script import ScriptParts, Settings
from mesh.views.pytorch.loop.step import Step
from mesh.views.spec.job import DEFAULT_SHARDS
from mesh.views.spec.saved import read_weights

_log = logging.getLogger("mesh")


def join(
    model: Any,
    optimizer: Any,
    dataset: Any = None,
    *,
    batch: int | None = None,
    shards: int = DEFAULT_SHARDS,
    steps: int | None = None,
    epochs: int | None = None,
    seed: int = 0,
    collate: Callable[[list[Any]], Any] | None = None,
    sampler: Callable[[int, Any], Iterable[int]] | None = None,
    drop_last: bool = False,
    workers: int = 0,
    threads: int = 1,
    state: Any = None,
    out: str | os.PathLike[str] | None = None,
    check: bool = True,
    nonfinite: Literal["stop", "pass"] = "stop",
) -> "Loop":
    """The steps of a run, for a `for` loop whose body depends on nothing but the state. See docs/loop.md."""
    numbers: dict[str, Any] = {
        "batch": batch,
        "shards": shards,
        "steps": steps,
        "epochs": epochs,
        "seed": seed,
        "workers": workers,
    }
    given = {
        name: value.__index__() if hasattr(value, "__index__") else value for name, value in numbers.items()
    }
    settings = parse(
        Settings, given | {"drop_last": drop_last, "threads": threads, "check": check, "nonfinite": nonfinite}
    )
    parts = ScriptParts(model, optimizer, dataset, collate, sampler, state, settings)
    if (wanted := init().orders.device) == "cuda" and parts.state.device.type != wanted:
        raise BadValue(
            "--device is cuda, but the script's model is on the CPU; move it with model.to(init().device)"
        )
    if parts.state.device.type == "cuda" and init().card and not parts.state.device.index:
        _log.warning(
            "task %d shares cuda:0 with another task; move its model with model.to(init().device)",
            init().rank,
        )
    return Loop(parts, None if out is None else Path(out).expanduser().absolute())


class Loop:
    """Its iterator is a new object, so that `break` drops that even if the script keeps this one."""

    def __init__(self, parts: ScriptParts, out: Path | None) -> None:
        self._parts, self._out = parts, out

    def __len__(self) -> int:
        if (length := self._parts.length) is None:
            raise TypeError("the length of this run is not known before it starts")
        return length

    def __iter__(self) -> Iterator[Step]:
        place, script = init(), running_script()
        if place.is_peer and place.has_joined:
            raise BadValue(
                "under `mesh run`, `mesh peer`, srun and torchrun, a script joins once; "
                "change phases inside the loop"
            )
        place.has_joined, reader = True, place.orders.reader
        if not (_log.handlers or logging.getLogger().handlers):
            logs.configure(rank=place.rank if place.tasks else None)
        if place.tasks:
            report_failures()
        if reader and reader.task == "pretrained":
            report(
                reader,
                lambda: self._parts.save_pretrained(read_weights(Path(reader.source)), Path(reader.target)),
            )
        with ExitStack() as stack:
            program = self._parts.open_program(
                stack, Path(script.script) if script.script else None, place.orders.threads
            )
            session = None
            if reader:
                drive: Callable[[], None] = partial(report, reader, partial(read_run, program, reader))
            else:
                drive = (session := Session(place, program, script, self._out)).drive
            stack.enter_context(program.hooks.installed())
            numbers = stack.enter_context(closing(due_steps(program, drive)))
            has_left = False
            for number in numbers:
                with program.stepping(
                    number, session.begin_step(number) if session else lambda: False
                ) as step:
                    try:
                        yield step
                    except GeneratorExit:
                        if session and session.has_given_up:
                            raise
                        if program.turn is not step or not was_left_by_break():
                            _log.warning(
                                "the loop was left in step %d, and not by break, so the run has not ended",
                                number,
                            )
                            raise
                        step.stop()
                        has_left = True
                if has_left:
                    _end(numbers, is_alone=not (reader or place.is_peer))
                    return


def _end(numbers: Iterator[int], is_alone: bool) -> None:
    """After `break`, no exception can reach the script, and no step can be given to it."""
    try:
        if (number := next(numbers, None)) is not None:
            raise MeshError(
                f"the loop was left by break, but must take step {number}; step.stop() ends a run more safely"
            )
    except SystemExit as stop:
        if not is_alone:
            exit_at_once(int(bool(stop.code)))
    except MeshError as error:
        _log.error("%s", error)
        if not is_alone:
            exit_at_once(1)
