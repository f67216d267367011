"""A simulated network, clock and set of machines around the real state machine, replayable from a seed."""

import copy
import heapq
import itertools
import random
from collections import Counter
from dataclasses import replace
from unittest import mock
from unittest.mock import patch

import numpy as np
from greenlet import getcurrent, greenlet

from mesh import wire
from mesh.core import Lockstep, Settings
from mesh.errors import Refused
from mesh.exchange import reduce_scatter
from mesh.exchange.interface import Path
from mesh.log import Entry
from mesh.messages import Gradients, Heartbeat, Phase, Reply, Total
from mesh.ops import Op, rate_to_bits
from mesh.snapshot import LARGE_STATE_BYTES
from mesh.state.replica import Replica
from mesh.tree import subtrees
from tests.support.carrier import Fabric, ToyCarrier
from tests.support.invariants import Invariants
from tests.support.toy import MemoryStore, Toy

TIMEOUT_S = 1.0
TICK_S = 0.125
#: Events that are waiting at one time.
STORM = 10_000
#: A toy of this width trades slices, as only a large model otherwise would.
SLICED = 700
patch.multiple(reduce_scatter, PAIR_BYTES=4 * SLICED, GROUP_BYTES=4 * SLICED).start()


class OpenLockstep(Lockstep):
    """With its parts laid open, for invariants to look at and faults to strike."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        vars(self).update(vars(self._parts))

    @property
    def is_at_rest(self):
        return self._position.is_at_rest

    @property
    def evicted(self):
        return self.heartbeats.evicted


class Words:
    """Fused steps whose waits end at once. `board` stands for the shared pages."""

    def __init__(self, rank, program, board):
        self.rank, self.program, self.board = rank, program, board
        self.forget()

    def forget(self):
        for parity in range(2):
            self.board.pop((self.rank, parity), None)

    def run(self, step, count, spans, era, _record):
        for now in range(step, step + count if all(first < end for first, end in spans.values()) else step):
            nodes = [node for span in spans.values() for node in subtrees(self.program.shards, span)]
            own = np.zeros((len(subtrees(self.program.shards, spans[self.rank])), 1), np.float32)
            for node, out in zip(subtrees(self.program.shards, spans[self.rank]), own, strict=True):
                self.program.compute(now, node, out)
            self.board[self.rank, now % 2] = (now, spans[self.rank], era), own.tobytes()
            slots = [self.peek(rank, now, span, era) for rank, span in spans.items()]
            if not all(slots):
                return now - step, True
            self.program.apply(now, tuple(nodes), np.frombuffer(b"".join(slots), np.float32)[:, None])
            if now == step + count - 1:
                return count, False
        return 0, True

    def peek(self, rank, step, span, era):
        stamp, slot = self.board.get((rank, step % 2), (None, None))
        return slot if stamp == (step, span, era) else None


class Node:
    """A machine of the cluster, and the port and lock of the process on it."""

    def __init__(self, cluster, rank, store):
        self._cluster, self.rank, self.store = cluster, rank, store
        self.machine = None
        self.boot = 0
        self.known_boots = {}
        self.stalled_until = 0.0
        self.working, self.rested_at = False, None
        #: Whether it is gone for good, and whether that is because it has left.
        self.evicted = self.has_left = False
        self.address, self.has_moved = f"home {rank}", False
        #: Where its options say that the others are, and the ranks for which that has just been changed.
        self.listed, self.relisted = {other: f"home {other}" for other in range(cluster.settings.peers)}, ()
        #: The seconds that a shard takes, on top of a step's usual time.
        self.shard_s = 0.0
        #: Whether it joined afresh, and took its log from an evicted peer.
        self.misled = False
        self.notes = []
        #: By the first word of an activity's name, the seconds that it takes.
        self.durations = {}
        #: While it is inside a slow call: the thread that made it, and the data that waits for it.
        self.thread, self.inbox = None, []

    def send(self, ranks, message):
        self._cluster.send(self, ranks, message)

    def dials(self, other):
        return self.machine.heartbeats.book.endpoints.get(other.rank, self.listed.get(other.rank))

    def buffer(self, _step, size):
        return np.empty(size, np.uint8).data

    def backlog(self):
        return {}

    def release(self):
        if self.durations and self.machine:
            self._cluster.take_time(self)

    def acquire(self):
        pass


class Cluster:
    """After every event it checks the invariants of docs/protocol.md."""

    def __init__(
        self, seed, peers, width=1, through_wire=False, recomputing=1, toy=Toy, carries=False, **settings
    ):
        self.rng = random.Random(seed)
        self.now = 0.0
        usual = {"checkpoint_s": 0.7, "audit_s": 0.5, "balances": False}
        self.settings = Settings(0, peers, TIMEOUT_S, **usual | settings)
        self.fabric = Fabric(self.rng) if carries else None
        self.width, self.through_wire = width, through_wire
        self.toy, self.whole_step = toy, toy(width).whole_step
        self.loss = self.duplication = self.straggling = 0.0
        self.step_s, self.latency_s, self.tick_s = 0.04, 0.01, TICK_S
        self.cuts = set()
        #: Below 1, a lone peer's steps are copied unaudited sooner than they would be.
        self.recomputing = recomputing
        self.tap = lambda sender, receiver, message: True
        self.states_must_be_right = True
        self.replies, self._joins = {}, {}
        self.newcomers_shard_s = 0.0
        #: How often some things have happened, to show that a search reaches them.
        self.tally = Counter()
        self.invariants = Invariants(self)
        self.acknowledged = self.invariants.acknowledged
        self._board, self._large_bytes = {}, 0 if seed % 3 == 2 else LARGE_STATE_BYTES
        self._heap, self._order = [], itertools.count()
        self.nodes = [Node(self, rank, self._new_store()) for rank in range(peers)]
        for node in self.nodes:
            self.start(node)

    def at(self, delay, action, *arguments):
        heapq.heappush(self._heap, (self.now + delay, next(self._order), action, arguments))

    def run(self, seconds, until=lambda: False):
        """Return whether `until` came true in time."""
        end = self.now + seconds
        while self._heap and self._heap[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._heap)
            action(*arguments)
            assert len(self._heap) < STORM, "messages cause ever more messages"
            if until():
                return True
        self.now = end
        return until()

    def start(self, node):
        node.boot, node.known_boots, node.working, node.stalled_until = next(self._order), {}, False, 0.0
        settings = replace(self.settings, rank=node.rank, address=node.address, has_moved=node.has_moved)
        program, rng, node.machine = self.toy(self.width), random.Random(node.boot), None
        fuses = settings.shares_memory and self.width == 1 and self.toy is Toy
        fused = Words(node.rank, program, self._board) if fuses else None
        carrier = self.fabric and ToyCarrier(self.fabric, program)
        with mock.patch.object(Replica, "large_bytes", self._large_bytes):
            node.machine = OpenLockstep(
                settings, program, node.store, node, rng, self.now, fused, node, carrier
            )
        for rank in node.relisted:
            if rank in node.machine.heartbeats.book.endpoints and node.listed[rank]:
                node.machine.relocate(rank, node.listed[rank])
        node.relisted = ()
        node.machine.contacts.meet(*node.listed, *node.machine.heartbeats.book.endpoints)
        node.machine.rounds.meter.window_s, node.machine.rounds.meter.probe_window_s = 0.3, 0.1
        node.machine.replica.large_bytes = self._large_bytes
        node.machine.transfer.chunk_bytes = 400
        node.machine.transfer.allowed_timeouts *= self.recomputing
        node.machine.transfer.allowed_audits *= self.recomputing
        self.invariants.watch(node)
        self._tick(node, node.boot)

    def crash(self, node, lose_checkpoint=False):
        if node.thread:
            node.thread.throw()
        if node.machine:
            self.tally.update(carried=node.machine.rounds.steps[Path.CARRIED])
        node.machine, node.boot, node.thread, node.inbox = None, next(self._order), None, []
        if lose_checkpoint and node.store.saved:
            del node.store.saved[max(node.store.saved)]

    def join(self, sponsor):
        """The newcomer starts once the sponsor has answered with its rank."""
        request = self.submit(sponsor, Op.ROSTER, joiner=0)
        self._joins[request] = sponsor
        return request

    def leave(self, node):
        request = f"r{next(self._order)}"
        return self._request(node, request, lambda: node.machine.leave(request, self.now))

    def move(self, node):
        self.crash(node)
        node.address, node.has_moved = f"place {next(self._order)}", True
        self.relist(node)
        self.tally.update(moves=1)

    def relist(self, node):
        """For its next start, its operator tells it where the others are."""
        node.listed = {other.rank: other.address for other in self.nodes}
        node.relisted = node.listed.keys() - {node.rank}

    def _welcome(self, sponsor, rank):
        while len(self.nodes) <= rank:
            self.nodes.append(unused := Node(self, len(self.nodes), self._new_store()))
            unused.evicted = True
        node = self.nodes[rank]
        assert node.evicted and not node.boot, "two newcomers were given one rank"
        node.store, node.evicted, node.has_moved = self._new_store(is_spare=True), False, True
        node.listed = {other.rank: sponsor.dials(other) for other in self.nodes}
        self.tally.update(joins=1)
        node.listed[sponsor.rank], node.shard_s = sponsor.address, self.newcomers_shard_s
        self.start(node)

    def wipe(self, node):
        self._replace_store(node, self._new_store())

    def restore(self, node, backup, is_noticed):
        """A real folder notices that it is a copy, unless the whole disk was rolled back."""
        store = copy.deepcopy(backup)
        if is_noticed:
            store.hard_state = replace(
                store.hard_state, identity=self._new_store().hard_state.identity, promises=()
            )
        # The folder also has the options of its time, so it takes the present ones for changed.
        node.relisted = node.listed.keys() - {node.rank} if node.has_moved else ()
        self._replace_store(node, store)

    def submit(self, node, op, request=None, pinned=False, evict=(), rate=0.0, **fields):
        entry = Entry(op, request=request or f"r{next(self._order)}", rate_bits=rate_to_bits(rate), **fields)
        return self._request(node, entry.request, lambda: node.machine.submit(entry, self.now, pinned, evict))

    def run_control(self, node, command):
        request = f"r{next(self._order)}"
        return self._request(node, request, lambda: getattr(node.machine.run_control, command)(request))

    def reply_to(self, request, seconds=3 * TIMEOUT_S):
        assert self.run(seconds, lambda: request in self.replies), f"{request} was never answered"
        return self.replies[request]

    def members(self):
        return [node for node in self.nodes if not node.evicted]

    def longest_log(self):
        return self.invariants.longest_log()

    def state_is_right(self, node):
        replica = node.machine.replica
        if replica.is_in_step:
            return True
        return not replica.run or replica.program.state == self.invariants.oracle(replica.run, replica.step)

    def _request(self, node, request, send):
        self.replies.pop(request, None)
        try:
            send()
        except Refused as error:
            self.replies[request] = Reply(request, error=str(error))
        self._look(node)
        return request

    def _replace_store(self, node, store):
        self.crash(node)
        self.invariants.abandon(node.store)
        node.store, node.evicted, node.misled, node.has_left = store, False, False, False

    def _new_store(self, is_spare=False):
        return MemoryStore(1 + self.rng.getrandbits(60), is_spare)

    def _deferred(self, node, boot, action, *arguments):
        """Whether the event cannot happen now: its process is dead, or is stalled and takes it later."""
        if node.boot != boot:
            return True
        if self.now < node.stalled_until:
            self.at(node.stalled_until - self.now + self.rng.random() * 0.01, action, *arguments)
            return True
        return False

    def _enter(self, node, action, *arguments):
        """Run the daemon's main thread, which a slow call suspends."""
        if node.durations:
            greenlet(action).switch(*arguments)
        else:
            action(*arguments)

    def take_time(self, node):
        seconds = node.durations.get(node.machine.activity.name.split()[0])
        if seconds and getcurrent().parent:
            node.thread = getcurrent()
            self._settle(node, wake=False)
            self.at(seconds * (0.8 + 0.2 * self.rng.random()), self._return, node, node.boot)
            getcurrent().parent.switch()

    def _return(self, node, boot):
        if self._deferred(node, boot, self._return, node, boot):
            return
        thread, node.thread = node.thread, None
        thread.switch()
        while node.inbox and not node.thread:
            self._enter(node, self._receive, node, *node.inbox.pop(0))
        if not node.thread:
            self._settle(node)

    def _look(self, node):
        if node.thread:
            node.machine.attend(self.now)
            self._settle(node, wake=False)
        else:
            self._enter(node, self._tick_now, node)

    def _tick_now(self, node):
        node.machine.tick(self.now)
        self._settle(node)

    def _tick(self, node, boot):
        if not self._deferred(node, boot, self._tick, node, boot):
            self._look(node)
            self.at(self.tick_s, self._tick, node, boot)

    def _work(self, node, boot):
        if self._deferred(node, boot, self._work, node, boot):
            return
        if node.thread:
            node.working = False
        else:
            self._enter(node, self._work_now, node)

    def _work_now(self, node):
        machine = node.machine
        node.working = machine.work(self.now)
        if node.working:
            program = machine.replica.program
            self.at(
                self.step_s * self.rng.random() + program.worked * node.shard_s, self._work, node, node.boot
            )
            program.worked = 0
        elif machine.has_news or (machine.replica.step, machine.replica.jumps) != node.rested_at:
            if not machine.rounds.missing:
                node.rested_at = machine.replica.step, machine.replica.jumps
            if machine.has_news or not machine.rounds.missing:
                machine.tick(self.now)
        self._settle(node, wake=False)

    def _deliver(self, sender, sender_boot, node, boot, message):
        if self._deferred(node, boot, self._deliver, sender, sender_boot, node, boot, message):
            return
        if (sender, node.rank) in self.cuts:
            return
        if not self._is_dialled(self.nodes[sender], sender_boot, node):
            return
        # The link's one guarantee: after a rank's new process is heard, its old one's heartbeats never are.
        known, is_heartbeat = node.known_boots.get(sender, -1), type(message) is Heartbeat
        if sender_boot < known and is_heartbeat:
            return
        if sender_boot > known:
            node.known_boots[sender] = sender_boot
            node.machine.connect(sender)
        if not node.thread:
            self._enter(node, self._receive, node, sender, message)
        elif is_heartbeat:
            node.machine.receive(sender, message, self.now)
            self._look(node)
        else:
            node.inbox.append((sender, message))

    def _is_dialled(self, sender, sender_boot, node):
        """A peer hears only whom it dials. One that calls from elsewhere may be dialled there instead."""
        if node.dials(sender) == sender.address:
            return True
        is_calling = sender.boot == sender_boot and sender.machine and sender.dials(node) == node.address
        is_announced = is_calling and any(
            sender.rank in each.machine.heartbeats.book.endpoints for each in (sender, node)
        )
        if is_announced and not (node.thread and self.rng.random() < 0.5):
            node.machine.relocate(sender.rank, sender.address)
        return False

    def _receive(self, node, sender, message):
        node.machine.receive(sender, message, self.now)
        self.tally["totals"] += type(message) is Total
        if type(message) not in (Gradients, Total):
            node.machine.tick(self.now)
        self._settle(node)

    def _settle(self, node, wake=True):
        self.invariants.check(node)
        if output := node.machine.drain():
            for reply in output.replies:
                self.replies[reply.id] = reply
                self.invariants.check_reply(node, reply)
                if self._joins.pop(reply.id, None) and not reply.error and not node.evicted:
                    self._welcome(node, reply.result["rank"])
            node.notes += output.warnings
        if node.machine.evicted and node.machine.phase is Phase.LEFT and not node.has_left:
            node.evicted = node.has_left = True
            self.tally.update(leaves=1)
        if wake and not node.working:
            node.working = True
            self.at(0, self._work, node, node.boot)

    def send(self, node, ranks, message):
        chance = self.rng.random
        if self.through_wire or type(message) in (Gradients, Total):
            message = wire.decode(wire.encode(message))
        for rank in ranks:
            if chance() < self.loss or not self.tap(node.rank, rank, message):
                continue
            if rank >= len(self.nodes):
                continue
            receiver = self.nodes[rank]
            for _ in range(1 + (chance() < self.duplication) if receiver.machine else 0):
                delay = chance() * (2 * TIMEOUT_S if chance() < self.straggling else self.latency_s)
                self.at(delay, self._deliver, node.rank, node.boot, receiver, receiver.boot, message)
