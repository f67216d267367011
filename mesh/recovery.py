"""Choose the stored state from which a peer goes on."""

from collections.abc import Iterable
from dataclasses import replace

from mesh.context import Context
from mesh.errors import StorageError
from mesh.limits import NEVER
from mesh.log import ControlLog
from mesh.replica import Replica
from mesh.snapshot import Snapshot, hull


def choose(snapshots: Iterable[Snapshot], log: ControlLog) -> tuple[Snapshot | None, Snapshot | None]:
    """Of those that lie on the log's history, newest first: the first base, and the first one before it."""
    own = None
    for snapshot in snapshots:
        if log.supports(snapshot.tag, snapshot.step):
            if snapshot.is_base:
                return snapshot, own
            own = own or snapshot
    return None, own


def read_checkpoints(
    context: Context, replica: Replica, by_step: int = NEVER, audited: bool = False
) -> tuple[Snapshot, Snapshot | None]:
    """Load the newest checkpoint, or else the initial state. Return the base, and our own state after it.

    With `audited`, only a base will do, and only one whose whole history is confirmed.
    """
    log = replica.log
    stored = (
        snapshot
        for snapshot in context.store.checkpoints(log.run)
        if log.init.step < snapshot.step <= by_step
        and not (audited and (snapshot.unaudited or not snapshot.is_base))
    )
    base, own = replica.activity.call_once("reading checkpoints", choose, stored, log)
    replica.reset()
    initial = replace(replica.snapshot(), is_base=True)
    base = base or initial
    start = own or base
    if {len(base.data), len(start.data)} != {len(initial.data)}:
        raise StorageError(
            f"the checkpoint of step {start.step} is not of this job, whose state has another size; "
            "move it away to use an earlier one"
        )
    if start is not initial:
        replica.load(start)
    return replace(base, unaudited=hull(base.unaudited, start.unaudited)), own
