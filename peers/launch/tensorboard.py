"""Copy a run's loss log into TensorBoard's event files while it trains."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from mesh.errors import BadValue, MeshError
from mesh.peers.store.history import read_history
from mesh.peers.store.loss_log import LossLog
from mesh.peers.store.outdir import state_folders

_INTERVAL_S = 10.0


@contextmanager
def writing_events(out: Path, target: Path) -> Iterator[None]:
    """It writes the whole run, and has TensorBoard drop what an earlier start wrote."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError as error:
        raise BadValue("--tensorboard needs the [tensorboard] extra of lockstep-mesh") from error
    # A name such as s3://… would have the library open a connection.
    with closing(SummaryWriter(str(target.absolute()), purge_step=0)) as writer:
        written, is_over = dict[str, int](), threading.Event()

        def follow() -> None:
            while not is_over.wait(_INTERVAL_S):
                _copy(out, writer, written)

        (thread := threading.Thread(target=follow, name="tensorboard", daemon=True)).start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()
            _copy(out, writer, written)


def _copy(out: Path, writer: Any, written: dict[str, int]) -> None:
    """`written` has each tag's latest step. A folder that is being replaced is read the next time."""
    with suppress(MeshError, OSError):
        if history := read_history(state_folders(out)):
            for tag, points in LossLog.read(history.folders, history.log.run).series().items():
                for step, value in points:
                    if step > written.get(tag, -1):
                        writer.add_scalar(tag, value, step)
                        written[tag] = step
            writer.flush()
