"""A simulated network, clock and set of machines around the real state machine, replayable from a seed."""

import heapq
import itertools
import random
from dataclasses import replace

import numpy as np

from mesh import slices, wire
from mesh.context import Settings
from mesh.errors import Refused
from mesh.lockstep import Lockstep
from mesh.log import Entry
from mesh.messages import Reply, Sums
from mesh.ops import Op, rate_from_bits, rate_to_bits
from mesh.tree import subtrees
from tests.toy import MemoryStore, Toy, whole_step

TIMEOUT_S = 1.0
TICK_S = 0.125
#: A toy of this width trades slices, as only a large model otherwise would.
SLICED = 700
slices.PAIR_BYTES = slices.GROUP_BYTES = 4 * SLICED


class Words:
    """An express whose waits end at once. `board` stands for the shared pages."""

    def __init__(self, rank, program, board):
        self.rank, self.program, self.board = rank, program, board

    def run(self, step, count, spans, era):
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
    def __init__(self, rank, store):
        self.rank, self.store = rank, store
        self.machine = None
        self.boot = 0
        self.known_boots = {}
        self.stalled_until = 0.0
        self.working = False
        self.evicted = False
        #: Whether it joined afresh, and took its log from an evicted peer.
        self.misled = False
        self.notes = []


class Cluster:
    """After every event it checks the logs against each other, and states against an oracle."""

    def __init__(self, seed, peers, width=1, through_wire=False, **settings):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.settings = Settings(0, peers, TIMEOUT_S, **{"checkpoint_s": 0.7, "audit_s": 0.5, **settings})
        self.width, self.through_wire = width, through_wire
        self.loss = self.duplication = self.straggling = 0.0
        self.step_s, self.latency_s = 0.04, 0.01
        self.cuts = set()
        self.tap = lambda sender, receiver, message: True
        self.states_must_be_right = True
        self.replies, self.acknowledged = {}, {}
        self._board = {}
        self._heap, self._order, self._oracles = [], itertools.count(), {}
        self.nodes = [Node(rank, self._new_store()) for rank in range(peers)]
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
            if until():
                return True
        self.now = end
        return until()

    def start(self, node):
        node.boot, node.known_boots, node.working, node.stalled_until = next(self._order), {}, False, 0.0
        settings = replace(self.settings, rank=node.rank)
        node.machine = Lockstep(settings, Toy(self.width), node.store, random.Random(node.boot), self.now)
        node.machine.transfer.chunk_bytes = 400
        if settings.shares_memory and self.width == 1:
            node.machine.rounds.express = Words(node.rank, node.machine.replica.program, self._board)
        self._tick(node, node.boot)

    def crash(self, node, lose_checkpoint=False):
        node.machine, node.boot = None, next(self._order)
        if lose_checkpoint and node.store.saved:
            del node.store.saved[max(node.store.saved)]

    def wipe(self, node):
        self.crash(node)
        node.store, node.evicted, node.misled = self._new_store(), False, False

    def submit(self, node, op, request=None, pinned=False, evict=(), rate=0.0, **fields):
        entry = Entry(op, request=request or f"r{next(self._order)}", rate_bits=rate_to_bits(rate), **fields)
        return self._request(node, entry.request, lambda: node.machine.submit(entry, self.now, pinned, evict))

    def pace(self, node, command):
        request = f"r{next(self._order)}"
        return self._request(node, request, lambda: getattr(node.machine.pace, command)(request, self.now))

    def reply_to(self, request, seconds=3 * TIMEOUT_S):
        assert self.run(seconds, lambda: request in self.replies), f"{request} was never answered"
        return self.replies[request]

    def members(self):
        return [node for node in self.nodes if not node.evicted]

    def longest_log(self):
        return max((node.store.entries for node in self.members()), key=len)

    def state_is_right(self, node):
        replica = node.machine.replica
        return not replica.run or replica.program.state == self._oracle(replica.run, replica.step)

    def _request(self, node, request, send):
        self.replies.pop(request, None)
        try:
            send()
        except Refused as error:
            self.replies[request] = Reply(request, error=str(error))
        node.machine.tick(self.now)
        self._settle(node)
        return request

    def _new_store(self):
        return MemoryStore(1 + self.rng.getrandbits(60))

    def _deferred(self, node, boot, action, *arguments):
        """Whether the event cannot happen now: its process is dead, or is stalled and takes it later."""
        if node.boot != boot:
            return True
        if self.now < node.stalled_until:
            self.at(node.stalled_until - self.now + self.rng.random() * 0.01, action, *arguments)
            return True
        return False

    def _tick(self, node, boot):
        if not self._deferred(node, boot, self._tick, node, boot):
            node.machine.tick(self.now)
            self._settle(node)
            self.at(TICK_S, self._tick, node, boot)

    def _work(self, node, boot):
        if self._deferred(node, boot, self._work, node, boot):
            return
        node.working = node.machine.work(self.now)
        if node.working:
            self.at(self.step_s * self.rng.random(), self._work, node, boot)
        elif node.machine.context.news or not node.machine.rounds.missing:
            node.machine.tick(self.now)
        self._settle(node, wake=False)

    def _deliver(self, sender, sender_boot, node, boot, message):
        if self._deferred(node, boot, self._deliver, sender, sender_boot, node, boot, message):
            return
        # The link's one guarantee: after a rank's new process is heard, its old one never is.
        known = node.known_boots.get(sender, -1)
        if sender_boot < known or (sender, node.rank) in self.cuts:
            return
        if sender_boot > known:
            node.known_boots[sender] = sender_boot
            node.machine.connect(sender)
        node.machine.receive(sender, message, self.now)
        if type(message) is not Sums:
            node.machine.tick(self.now)
        self._settle(node)

    def _settle(self, node, wake=True):
        context, rng = node.machine.context, self.rng
        for ranks, message in context.messages:
            if self.through_wire or type(message) is Sums:
                message = wire.decode(wire.encode(message))
            for rank in ranks:
                if rng.random() < self.loss or not self.tap(node.rank, rank, message):
                    continue
                receiver = self.nodes[rank]
                for _ in range(1 + (rng.random() < self.duplication) if receiver.machine else 0):
                    delay = rng.random() * (
                        2 * TIMEOUT_S if rng.random() < self.straggling else self.latency_s
                    )
                    self.at(delay, self._deliver, node.rank, node.boot, receiver, receiver.boot, message)
        for reply in context.replies:
            self.replies[reply.id] = reply
            index = node.machine.log.index_of(reply.id)
            if not reply.error and index is not None and not node.evicted:
                self.acknowledged[index] = node.machine.log.entries[index]
                assert reply.result["step"] == self.acknowledged[index].step
        node.notes += context.notes
        for outbox in (context.messages, context.replies, context.notes, context.events):
            outbox.clear()
        if wake and not node.working:
            node.working = True
            self.at(0, self._work, node, node.boot)
        self._check(node)

    def _check(self, node):
        if node.evicted:
            return
        entries = node.store.entries
        if self._holds_an_evicted_log(node):
            node.evicted = node.misled = True
            return
        longest = self.longest_log()
        assert entries == longest[: len(entries)], "two peers have different control logs"
        for index, entry in self.acknowledged.items():
            assert longest[index : index + 1] == [entry], "an acknowledged op was lost"
        requests = [entry.request for entry in longest if entry.request]
        assert len(requests) == len(set(requests)), "a request was applied twice"
        if self.states_must_be_right:
            for other in self.members() if entries is longest else [node]:
                assert not other.machine or self.state_is_right(other), f"rank {other.rank} has a wrong state"

    def _holds_an_evicted_log(self, node):
        entries, evicted = node.store.entries, [other.store.entries for other in self.nodes if other.evicted]
        return (
            not any(node.store.vows.identity in entry.roster for entry in entries)
            and any(entries == log[: len(entries)] for log in evicted)
            and any(
                a != b for other in self.members() for a, b in zip(entries, other.store.entries, strict=False)
            )
        )

    def _oracle(self, run, step):
        """The state at a step, from the longest log alone."""
        init, *later = self.longest_log()[run - 1 :]
        changes = itertools.takewhile(lambda entry: entry.op is not Op.INIT, later)
        rates = tuple((entry.step, entry.rate_bits) for entry in changes if entry.op is Op.SET_LR)
        states = self._oracles.setdefault((init.step, init.shards, rates), [0])
        for t in range(init.step + len(states) - 1, step):
            in_force = sorted((change for change in rates if change[0] <= t), key=lambda change: change[0])
            rate = rate_from_bits(in_force[-1][1]) if in_force else Toy.initial_rate
            states.append(whole_step(states[-1], t, init.shards, rate))
        return states[step - init.step]
