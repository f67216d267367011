"""What a script's `join` does for `mesh verify` and `mesh export`. The script ends with it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from mesh.errors import MeshError, StorageError
from mesh.peers.launch.replay import confirm, unpack
from mesh.peers.launch.script import ReaderOrders
from mesh.peers.script.initial import give_initial
from mesh.peers.store import initial
from mesh.peers.store.outdir import history_in
from mesh.views.pytorch.loop.program import LoopProgram


def read_run(program: LoopProgram, orders: ReaderOrders) -> dict[str, Any]:
    history = history_in(folder := Path(orders.source))
    if (path := initial.find(history.folders)) is None:
        raise StorageError(f"{folder} has lost the file of its initial state")
    give_initial(program, path)
    return (
        confirm(folder, history, program, orders.first, orders.last)
        if orders.task == "verify"
        else unpack(history, program, Path(orders.target))
    )


def report(orders: ReaderOrders, task: Callable[[], dict[str, Any] | None]) -> NoReturn:
    try:
        result = task() or {}
    except MeshError as error:
        result = {"error": str(error)}
    Path(orders.report).write_text(json.dumps(result))
    raise SystemExit(0)
