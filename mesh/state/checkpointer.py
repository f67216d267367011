"""Decide when to save which state."""

from mesh.control.context import Context
from mesh.state.audit import Auditor
from mesh.state.replica import Replica


class Checkpointer:
    def __init__(self, context: Context, replica: Replica, auditor: Auditor, now_s: float) -> None:
        self._interval_s, self._storage = context.settings.checkpoint_s, context.storage
        self._replica, self._auditor = replica, auditor
        # The marks last saved: of a base under True, and of a later state of our own under False.
        self._saved: dict[bool, tuple[bytes, int]] = {}
        self._due_s, self._own_due_s = now_s + self._interval_s, now_s

    def poll(self, is_alone: bool, now_s: float) -> None:
        """Only a peer that has no audits takes a snapshot for a periodic checkpoint."""
        if now_s >= self._due_s:
            self.save(is_alone and now_s >= self._own_due_s, now_s)

    def save(self, with_own: bool, now_s: float) -> None:
        """Save the base and, `with_own`, the state that we have reached since."""
        auditor, replica = self._auditor, self._replica
        # The initial state can be drawn again, so it is saved only as the state at which a run rests.
        is_initial = auditor.base.step == replica.log.init.step
        snapshots = [] if is_initial else [auditor.base]
        if with_own and replica.has_state and (replica.step > auditor.base.step or is_initial):
            snapshots.append(auditor.own_state())
        for snapshot in snapshots:
            if self._saved.get(snapshot.is_base) != (name := (snapshot.mark, replica.failed_copies)):
                self._saved[snapshot.is_base] = name
                self._due_s, self._own_due_s = now_s + self._interval_s, now_s + auditor.interval_s
                self._storage.store.checkpoint(replica.run, snapshot)

    def note_restore(self, now_s: float) -> None:
        """The state came from our own disk."""
        self._own_due_s = now_s + self._auditor.interval_s

    def note_copy(self, now_s: float) -> None:
        """The state came from another peer."""
        self._due_s = now_s

    def forget(self) -> None:
        """What we saved may have been discarded."""
        self._saved.clear()
