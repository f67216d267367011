"""The invariants of docs/protocol.md, checked on a simulated cluster against an oracle."""

import inspect
import itertools
import sys
import textwrap

from mesh.ops import Op, rate_from_bits
from mesh.page import LOSS_RING
from mesh.snapshot import STEP_BYTES
from tests.support.toy import Toy


def plant(monkeypatch, owner, method, right, wrong):
    """Put a bug into the source of a method, to show that the invariants catch it."""
    source, scope = textwrap.dedent(inspect.getsource(getattr(owner, method))), {}
    assert right in source
    exec(source.replace(right, wrong), vars(sys.modules[owner.__module__]), scope)
    monkeypatch.setattr(owner, method, scope[method])


def require_lawful_promises(hard_state):
    for earlier, later in itertools.combinations(hard_state.promises, 2):
        assert earlier.identity not in later.entry.roster, (
            "a peer holds a second promise whose roster has the first one's origin"
        )


def require_lawful_members(entries):
    joiners = [entry.joiner for entry in entries if entry.joiner is not None]
    assert len(joiners) == len(set(joiners)), "a rank was given out twice"
    leavers = {entry.leaver for entry in entries}
    assert not entries or set(entries[-1].roster) - leavers - {0}, "every member has left"


class Promises:
    """Every promise that was ever stored, as (identity, place, entry)."""

    def __init__(self):
        self.stored = set()

    def note(self, hard_state, length):
        require_lawful_promises(hard_state)
        self.stored.update((hard_state.identity, length, promise.entry) for promise in hard_state.promises)

    def require(self, place, entry):
        assert all((who, place, entry) in self.stored for who in entry.roster if who), (
            "an entry was committed before its whole roster had stored a promise"
        )


class Invariants:
    def __init__(self, cluster):
        self._cluster, self._promises = cluster, Promises()
        self.acknowledged = {}
        # What a folder held before it was rolled back, by its identity.
        self._once_stored = set()
        self._abandoned, self._seen, self._oracles, self._states = [], {}, {}, {}

    def watch(self, node):
        """See each write of a node's store, until it crashes."""
        machine, storage, store = node.machine, node.machine.storage, node.store
        promises = self._promises

        class Watched:
            def __getattr__(self, name):
                return getattr(store, name)

            def write(self, hard_state, kept, entries):
                for promise in set(hard_state.promises) - set(storage.hard_state.promises):
                    if promise.entry.op is Op.SET_LR and machine.replica.run == machine.log.run:
                        begun = machine.replica.step + (
                            machine.rounds._own is not None or machine.replica.is_in_step
                        )
                        assert begun <= promise.entry.step, "a peer promised a step that it had begun"
                try:
                    store.write(hard_state, kept, entries)
                finally:
                    promises.note(store.hard_state, len(store.entries))

        storage.store, self._seen[node.rank] = Watched(), [None, None, None]

    def abandon(self, store):
        self._abandoned.append(store.entries)
        self._once_stored.update((store.hard_state.identity, entry) for entry in store.entries)
        self._states.clear()

    def longest_log(self):
        return max(map(_log, self._cluster.members()), key=len)

    def oracle(self, run, step):
        """The state at a step, from the longest log alone."""
        if run not in self._states:
            init, *later = self.longest_log()[run - 1 :]
            changes = itertools.takewhile(lambda entry: entry.op is not Op.INIT, later)
            rates = tuple((entry.step, entry.rate_bits) for entry in changes if entry.op is Op.SET_LR)
            states = self._oracles.setdefault((init.step, init.shards, rates), [0])
            self._states[run] = init, sorted(rates, key=lambda change: change[0]), states
        init, rates, states = self._states[run]
        for t in range(init.step + len(states) - 1, step):
            in_force = [bits for first, bits in rates if first <= t]
            rate = rate_from_bits(in_force[-1]) if in_force else Toy.initial_rate
            states.append(self._cluster.whole_step(states[-1], t, init.shards, rate))
        return states[step - init.step]

    def check(self, node):
        if node.evicted:
            return
        machine, seen = node.machine, self._seen[node.rank]
        if seen[0] != len(machine.log):
            seen[0] = len(machine.log)
            self._check_logs(node)
            for other in self._cluster.members():
                if other.machine:
                    self._check_state(other)
        elif (
            seen[1] != (state := (machine.replica.step, machine.replica.jumps))
            or seen[2] is not machine.auditor.base
        ):
            seen[1:] = state, machine.auditor.base
            self._check_state(node)

    def check_reply(self, node, reply):
        index = node.machine.log.index_of(reply.id)
        if reply.error or index is None or node.evicted:
            return
        self.acknowledged[index] = entry = node.machine.log.entries[index]
        assert reply.result["step"] == entry.step
        roster, stores = node.machine.log.roster, (other.store for other in self._cluster.nodes)
        assert all(
            s.entries[index : index + 1] == [entry] or (s.hard_state.identity, entry) in self._once_stored
            for s in stores
            if s.hard_state.identity in roster
        ), "an op was acknowledged before every member had stored it"

    def _check_logs(self, node):
        self._states.clear()
        for other in self._cluster.members():
            if self._holds_a_void_log(other):
                other.evicted = other.misled = True
        longest = self.longest_log()
        for other in self._cluster.members():
            assert _log(other) == longest[: len(_log(other))], "two peers have different control logs"
        for index, entry in self.acknowledged.items():
            assert longest[index : index + 1] == [entry], "an acknowledged op was lost"
        if longest:
            self._promises.require(len(longest) - 1, longest[-1])
        requests = [entry.request for entry in longest if entry.request]
        assert len(requests) == len(set(requests)), "a request was applied twice"
        require_lawful_members(longest)
        floor = 0
        for entry in longest:
            assert entry.op is not Op.SET_LR or entry.step >= floor, "an older rate overrides a newer one"
            floor = 0 if entry.op is Op.INIT else entry.step if entry.is_immediate else floor

    def _check_state(self, node):
        replica, base = node.machine.replica, node.machine.auditor.base
        if not replica.run or node.machine.activity.name or node.machine.replica.log.run != replica.run:
            return
        # A backup's checkpoint may lie past an op that came later. Nobody follows it, and it will learn.
        identity, longest = node.machine.storage.hard_state.identity, self.longest_log()
        # Nor does anybody follow a leaver that was dropped, whose last steps may have passed a later op too.
        if identity not in longest[-1].roster and any(entry.leaver == identity for entry in longest):
            return
        is_behind = replica.step == replica.landed and len(replica.log) < len(longest)
        if is_behind and (
            not node.machine.contacts.is_admitted(node.rank)
            or identity not in longest[-1].roster
            or (identity, longest[len(replica.log)]) in self._once_stored
        ):
            return
        if self._cluster.states_must_be_right:
            assert self._cluster.state_is_right(node), f"rank {node.rank} has a wrong state"
        # The initial state is never copied, and is drawn anew for each replay.
        if not base.unaudited and base.step > replica.log.init.step:
            own = base.data[: STEP_BYTES + 4 * LOSS_RING + 8] if replica.validator else base.data
            is_right = int.from_bytes(own[-8:], "little") == self.oracle(replica.run, base.step)
            assert is_right, f"rank {node.rank} takes a wrong state for audited"

    def _holds_a_void_log(self, node):
        """A newcomer may have taken a commit, even its admission, from an evicted peer or a backup alone."""
        log, nodes = _log(node), self._cluster.nodes
        void = [*self._abandoned, *(_log(other) for other in nodes if other.evicted)]
        identity = (
            node.machine.storage.hard_state.identity if node.machine else node.store.hard_state.identity
        )
        return (
            not any(identity in entry.roster for entry in log[:-1] or log)
            and any(log == theirs[: len(log)] for theirs in void)
            and any(
                a != b for other in self._cluster.members() for a, b in zip(log, _log(other), strict=False)
            )
        )


def _log(node):
    return node.machine.log.entries if node.machine else node.store.entries
