"""One seed's worth of random faults and ops, then healing. `python -m tests.chaos FIRST COUNT` runs many."""

import random
import sys
import traceback
from collections import Counter

from mesh.messages import Phase
from mesh.ops import Op
from tests.cluster import SLICED, TIMEOUT_S, Cluster

CHAOS_S = 7.0


class Chaos:
    def __init__(self, seed):
        self.rng = rng = random.Random(f"chaos {seed}")
        peers = rng.choices(range(1, 9), weights=(1, 10, 10, 4, 2, 1, 0.5, 0.5))[0]
        width = rng.choice((1, 1, 600, SLICED))
        self.cluster = cluster = Cluster(
            seed, peers, width, seed % 16 == 0, cover=rng.random() < 0.6, shares_memory=seed % 4 == 1
        )
        cluster.loss, cluster.duplication = rng.choice((0, 0, 0.02, 0.2)), rng.choice((0, 0.1))
        cluster.straggling, cluster.latency_s = rng.choice((0, 0, 0.03)), rng.choice((0.005, 0.05))
        self.sent = []
        faults = (
            self.crash,
            self.stall,
            self.partition,
            self.wipe,
            self.fill_disk,
            self.evict,
            self.crash_all,
        )
        ops = (self.set_lr, self.init, self.pace, self.retry, self.two_rates, self.op_then_fault)
        # Each seed has its own mix, so that rare combinations are common in some.
        self.actions = [action for action in faults + ops if rng.random() < 0.6] + [self.set_lr]
        self.faults = [action for action in faults if action in self.actions] or [self.crash]

    def play(self):
        cluster = self.cluster
        self.init()
        while cluster.now < CHAOS_S:
            cluster.run(self.rng.expovariate(2.5))
            if node := self.somebody():
                (self.rng.choice(self.actions) if node.store.entries else self.init)(node)
        self.heal()
        return cluster

    def somebody(self):
        running = [node for node in self.cluster.members() if node.machine]
        return self.rng.choice(running) if running else None

    def init(self, node=None):
        first = self.rng.choice((0, 0, 2**32 - 5))
        node, shards = node or self.somebody(), self.rng.randint(1, 9)
        self.cluster.submit(node, Op.INIT, step=first, shards=shards, paused=self.rng.random() < 0.1)

    def set_lr(self, node):
        pinned = self.rng.random() < 0.2
        step = node.machine.replica.step + self.rng.randint(0, 30) if pinned else 0
        self.sent.append(
            self.cluster.submit(node, Op.SET_LR, pinned=pinned, step=step, rate=self.rng.random())
        )

    def two_rates(self, node):
        self.set_lr(node)
        self.set_lr(self.somebody())

    def op_then_fault(self, node):
        """Strike while the op is undecided, which chance alone would seldom do."""
        self.set_lr(node)
        self.cluster.run(self.rng.random() * 3 * self.cluster.latency_s)
        self.rng.choice(self.faults)(self.rng.choice((node, self.somebody())))

    def retry(self, node):
        if self.sent:
            self.cluster.submit(node, Op.SET_LR, request=self.rng.choice(self.sent), rate=0.25)

    def pace(self, node):
        self.cluster.pace(node, self.rng.choice(("pause", "resume", "resume", "task")))

    def crash(self, node):
        if self.rng.random() < 0.2:
            node.machine.close(self.cluster.now)
        self.cluster.crash(node, lose_checkpoint=self.rng.random() < 0.3)
        self.restart_later(node)

    def crash_all(self, _):
        for node in self.cluster.members():
            if node.machine:
                self.crash(node)

    def restart_later(self, node):
        self.cluster.at(self.rng.choice((0.05, 0.5, 2.5)) * self.rng.random(), self.restart, node)

    def restart(self, node):
        if node.machine is None and not node.evicted:
            self.cluster.start(node)

    def survivors_hold_the_log(self, node):
        """Losing the last folder that recorded the log would lose it, whatever the protocol."""
        log = self.cluster.longest_log()
        recorded = max(self.cluster.acknowledged, default=0)
        others = [other.store for other in self.cluster.members() if other is not node]
        return any(
            len(store.entries) > recorded and store.vows.identity in log[-1].roster for store in others
        )

    def wipe(self, node):
        if self.survivors_hold_the_log(node):
            self.cluster.wipe(node)
            self.restart_later(node)

    def evict(self, node):
        if self.survivors_hold_the_log(node):
            self.cluster.crash(node)
            node.evicted = True
            if other := self.somebody():
                self.ask_eviction(other)

    def ask_eviction(self, node):
        gone = [rank for rank in node.machine.context.members if self.cluster.nodes[rank].evicted]
        return gone and self.cluster.submit(node, Op.ROSTER, evict=gone)

    def stall(self, node):
        node.stalled_until = self.cluster.now + self.rng.random() * 3 * TIMEOUT_S

    def partition(self, _):
        ranks = range(len(self.cluster.nodes))
        side = {rank for rank in ranks if self.rng.random() < 0.5}
        cuts = {
            (a, b) for a in ranks for b in ranks if (a in side) != (b in side) and self.rng.random() < 0.9
        }
        self.cluster.cuts |= cuts
        self.cluster.at(self.rng.random() * 3 * TIMEOUT_S, self.cluster.cuts.difference_update, cuts)

    def fill_disk(self, node):
        node.store.full = True
        self.cluster.at(self.rng.random() * 2, setattr, node.store, "full", False)

    def heal(self):
        """With the faults gone, ops must commit, and all must train on and come to rest in one state."""
        cluster = self.cluster
        cluster.loss = cluster.straggling = 0
        cluster.cuts.clear()
        for node in cluster.members():
            node.store.full = False
            self.restart(node)
        # An OP_INIT that is still undecided would undo the pause below.
        cluster.run(6 * TIMEOUT_S, lambda: not any(n.machine.agreement._wishes for n in cluster.members()))
        self.insist(lambda node: self.ask_eviction(node) if node.store.entries else None)
        self.require_unaided_progress()
        if not cluster.longest_log():
            self.insist(lambda node: cluster.submit(node, Op.INIT, shards=3))
        for node in cluster.nodes:
            if node.evicted:
                self.return_after_eviction(node)
        self.replace_the_misled()
        self.insist(lambda node: cluster.submit(node, Op.SET_LR, rate=0.125))
        machines = [node.machine for node in cluster.members()]
        for _ in range(4):
            cluster.pace(self.somebody(), "resume")
            goal = max(machine.replica.step for machine in machines) + 4
            if cluster.run(3 * TIMEOUT_S, lambda goal=goal: all(m.replica.step >= goal for m in machines)):
                break
        else:
            raise AssertionError("no progress after healing")
        cluster.pace(self.somebody(), "pause")

        def united():
            paused = all(m.phase is Phase.PAUSED and not m.rounds.lost for m in machines)
            return paused and len({(m.replica.snapshot().digest, m.log.tag) for m in machines}) == 1

        assert cluster.run(5 * TIMEOUT_S, united), "the peers did not come to rest in one state"
        assert not any(machine.auditor.alarm.epoch for machine in machines), "an audit failed without a fault"

    def require_unaided_progress(self):
        """Before any further op, which could hide a stuck round by restarting it."""
        machines = [node.machine for node in self.cluster.members()]
        goal = max(machine.replica.step for machine in machines) + 2

        def is_well(machine):
            return not machine.log.run or machine.pace.pause_at is not None or machine.replica.step >= goal

        runs = {machine.log.run for machine in machines}
        assert self.cluster.run(
            10 * TIMEOUT_S, lambda: all(map(is_well, machines)) or runs != {m.log.run for m in machines}
        ), "no progress once the faults were gone"

    def return_after_eviction(self, node):
        cluster = self.cluster
        if node.misled or not any(
            node.store.vows.identity in entry.roster for entry in cluster.longest_log()
        ):
            return
        cluster.start(node)
        assert cluster.run(3 * TIMEOUT_S, lambda: node.machine.evicted), "an evicted peer was not told so"
        cluster.crash(node)
        if self.rng.random() < 0.5:
            cluster.wipe(node)
            cluster.start(node)

    def replace_the_misled(self):
        cluster = self.cluster
        cluster.run(2 * cluster.latency_s)
        for node in (node for node in cluster.nodes if node.misled and node.machine):
            assert cluster.run(3 * TIMEOUT_S, lambda n=node: n.machine.evicted), (
                "a misled peer was not told so"
            )
            cluster.wipe(node)
            cluster.start(node)

    def insist(self, send):
        """A request may meet the last stragglers and stalls, but not for ever."""
        cluster = self.cluster
        for _ in range(6):
            node = max(cluster.members(), key=lambda node: (len(node.store.entries), self.rng.random()))
            request = send(node)
            if not request or not cluster.reply_to(request, 6 * TIMEOUT_S).error:
                return
            cluster.run(0.3)
        raise AssertionError(f"an op never commits after healing: {cluster.replies[request].error}")


def main(first, count):
    tally = Counter()
    for seed in range(first, first + count):
        try:
            cluster = Chaos(seed).play()
        except Exception:
            print(f"seed {seed}: {traceback.format_exc().splitlines()[-1]}", flush=True)
            tally["failed"] += 1
            continue
        tally.update(clean=1, ops=len(cluster.acknowledged))
        for word in ("covering", "copied", "timed out"):
            tally[word] += sum(word in note for node in cluster.nodes for note in node.notes)
    print(dict(tally))
    return bool(tally["failed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
