"""Choose the stored state from which a peer goes on."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from mesh.control.storage import Store
from mesh.errors import StorageError
from mesh.log import ControlLog
from mesh.snapshot import Snapshot, hull
from mesh.state.replica import Replica


def choose_start(snapshots: Iterable[Snapshot], log: ControlLog) -> tuple[Snapshot | None, Snapshot | None]:
    """Of those that lie on the log's history, newest first: the first base, and the first one before it."""
    own = None
    for snapshot in snapshots:
        if log.supports(snapshot.tag, snapshot.step):
            if snapshot.is_base:
                return snapshot, own
            own = own or snapshot
    return None, own


def read_checkpoints(
    store: Store, replica: Replica, will_do: Callable[[Snapshot], bool] = lambda _: True
) -> tuple[Snapshot, Snapshot | None]:
    """Load the newest checkpoint, or else the initial state. Return the base, and our own state after it."""
    log = replica.log
    stored = (s for s in store.checkpoints(log.run) if s.step > log.init.step and will_do(s))
    base, own = replica.activity.call_once("reading checkpoints", choose_start, stored, log)
    replica.reset()
    initial = replace(replica.snapshot(), is_base=True)
    base = base or initial
    start = own or base
    if replica.has_fixed_size and {base.content.size, start.content.size} != {initial.content.size}:
        raise StorageError(
            f"the checkpoint of step {start.step} is not of this job, whose state has another size; "
            "move it away to use an earlier one"
        )
    if start is not initial:
        replica.load(start)
    return replace(base, unaudited=hull(base.unaudited, start.unaudited)), own


def discard_checkpoints(store: Store, replica: Replica, after: int) -> None:
    replica.activity.call_once("waiting for the disk", store.discard_after, replica.run, after)
