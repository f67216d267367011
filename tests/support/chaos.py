"""A seed's random faults and ops, then healing. `python -m tests.support.chaos FIRST COUNT` runs many."""

import copy
import random
import re
import sys
import traceback
from collections import Counter

from mesh.messages import Phase
from mesh.ops import Op
from tests.support.cluster import SLICED, TIMEOUT_S, Cluster
from tests.support.toy import LoopToy, Toy, ValidatedToy

CHAOS_S = 5.0
MOST_RANKS = 9


class Chaos:
    def __init__(self, seed):
        self.rng = rng = random.Random(f"chaos {seed}")
        peers = rng.choices(range(1, 9), weights=(1, 16, 14, 4, 1, 0.3, 0.1, 0.1))[0]
        width = rng.choice((1, 1, 600, SLICED))
        self.cluster = cluster = Cluster(
            seed,
            peers,
            width,
            seed % 128 == 0,
            rng.choice((1, 1, 0.01)),
            LoopToy if seed % 5 == 3 else ValidatedToy if seed % 10 == 6 else Toy,
            seed % 7 == 2,
            balances=rng.random() < 0.6,
            cover=rng.random() < 0.6,
            shares_memory=seed % 4 == 1,
        )
        cluster.loss, cluster.duplication = rng.choice((0, 0, 0.02, 0.2)), rng.choice((0, 0.1))
        cluster.straggling, cluster.latency_s = rng.choice((0, 0, 0.03)), rng.choice((0.005, 0.05))
        cluster.step_s = rng.choice((0.03, 0.12, 0.12, 0.2))
        if cluster.fabric:
            cluster.fabric.failing = rng.choice((0, 0, 0.2))
        self.sent, self.backups, self.is_corrupt = [], {}, False
        #: The longest that one call of the program takes.
        self.slowest_s = rng.choice((0, 0, 0, 0, 0, 0, 0.3, 1.5)) * TIMEOUT_S
        for node in cluster.nodes if self.slowest_s else ():
            kinds = [kind for kind in ("computing", "taking", "drawing", "loading") if rng.random() < 0.4]
            node.durations = {kind: self.slowest_s * rng.choice((0.2, 1)) for kind in kinds}
        faults = (
            self.crash,
            self.stall,
            self.partition,
            self.wipe,
            self.fill_disk,
            self.fail_writes,
            self.evict,
            self.crash_all,
            self.restore,
            self.move,
            *(self.corrupt, self.corrupt_then_fault, self.corrupt_unheard) * (rng.random() < 0.4),
        )
        ops = (
            *(self.set_lr, self.init, self.run_control, self.retry, self.two_rates),
            *(self.op_then_fault, self.evict_beside_op, self.back_up),
            *(
                self.join,
                self.join_then_fault,
                self.leave,
                self.leave_then_fault,
                self.two_leave,
                self.slow_down,
            ),
        )
        # Each seed has its own mix, so that rare combinations are common in some.
        self.actions = [action for action in faults + ops if rng.random() < 0.6] + [self.set_lr]
        self.faults = [action for action in faults[:10] if action in self.actions] or [self.crash]

    def play(self):
        cluster = self.cluster
        self.init()
        while cluster.now < CHAOS_S:
            cluster.run(self.rng.expovariate(3.5))
            if node := self.somebody():
                (self.rng.choice(self.actions) if node.store.entries else self.init)(node)
        self.heal()
        for node in cluster.nodes:
            cluster.crash(node)
        return cluster

    def somebody(self):
        running = [node for node in self.cluster.members() if node.machine]
        return self.rng.choice(running) if running else None

    def init(self, node=None):
        first = self.rng.choice((0, 0, 2**32 - 5))
        node, shards = node or self.somebody(), self.rng.randint(1, 9)
        # If all the first peers have lost their folders, it would begin a second group beside the others.
        if not node.store.entries and self.has_grown():
            return
        end = self.rng.choice((None, None, first + self.rng.randint(0, 40)))
        self.cluster.submit(node, Op.INIT, step=first, shards=shards, end=end, paused=self.rng.random() < 0.1)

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
        self.strike(node)

    def join(self, node):
        if len(self.cluster.nodes) < MOST_RANKS:
            self.cluster.newcomers_shard_s = self.rng.choice((0, 0, 0.1))
            self.cluster.join(node)

    def join_then_fault(self, node):
        self.join(node)
        self.cluster.run(self.rng.random() * self.rng.choice((3 * self.cluster.latency_s, 1)))
        self.strike(self.rng.choice((node, self.cluster.nodes[-1])))

    def leave(self, node):
        """Not in favour of peers that are gone for good, but for the odd heartbeat."""
        if self.survivors_hold_the_log(node) or len(self.cluster.members()) == len(self.cluster.nodes):
            self.cluster.leave(node)

    def leave_then_fault(self, node):
        self.leave(node)
        self.cluster.run(self.rng.random(), lambda: not node.machine or node.machine.agreement.has_request)
        self.cluster.run(self.rng.random() * 4 * self.cluster.latency_s)
        self.strike(node)

    def two_leave(self, node):
        self.leave(node)
        self.cluster.run(self.rng.random() * 2 * self.cluster.latency_s)
        if other := self.somebody():
            self.leave(other)

    def move(self, node):
        self.cluster.move(node)
        self.restart_later(node)

    def slow_down(self, node):
        node.shard_s = self.rng.choice((0, 0.03, 0.1))

    def strike(self, node):
        if (victim := self.rng.choice((node, self.somebody()))) and victim.machine and not victim.evicted:
            self.rng.choice(self.faults)(victim)

    def corrupt(self, node):
        self.is_corrupt, self.cluster.states_must_be_right = True, False
        node.machine.replica.program.state ^= 1 + self.rng.getrandbits(59)

    def corrupt_then_fault(self, node):
        """Strike before the next audit."""
        self.corrupt(node)
        self.cluster.run(self.rng.random() * 0.4)
        self.strike(node)

    def corrupt_unheard(self, node):
        """Its gradients mislead the others, and its digests never reach them."""
        self.corrupt(node)
        until_s = self.cluster.now + self.rng.random() * 2 * TIMEOUT_S

        def tap(sender, _, message):
            has_digest = getattr(getattr(message, "progress", message), "digest", b"")
            return not (has_digest and sender == node.rank and self.cluster.now < until_s)

        self.cluster.tap = tap

    def evict_beside_op(self, node):
        """Evict somebody while an op, or another eviction, is undecided."""
        self.rng.choice((self.set_lr, self.set_lr, self.init, self.evict))(node)
        self.cluster.run(self.rng.random() * 3 * self.cluster.latency_s)
        if victim := self.rng.choice((node, self.somebody())):
            self.evict(victim)

    def retry(self, node):
        if self.sent:
            self.cluster.submit(node, Op.SET_LR, request=self.rng.choice(self.sent), rate=0.25)

    def run_control(self, node):
        self.cluster.run_control(node, self.rng.choice(("pause", "resume", "resume", "task")))

    def crash(self, node):
        if self.rng.random() < 0.2 and not node.thread:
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
        others = [
            other.store for other in self.cluster.members() if other is not node and not is_leaving(other)
        ]
        if self.has_grown() and any(self.is_outdated(other, log) for other in self.cluster.nodes):
            return False
        return not node.evicted and any(
            len(store.entries) > recorded
            and all(store.hard_state.identity in its[-1].roster for its in (log, store.entries))
            for store in others
        )

    def has_grown(self):
        return len(self.cluster.nodes) > self.cluster.settings.peers

    def is_outdated(self, node, log):
        """Whether it may speak for an earlier roster. Then one of that roster's real members must stay."""
        if node.evicted:
            return bool(node.machine and not node.machine.evicted)
        entries, identity = node.store.entries, node.store.hard_state.identity
        return bool(entries) and len(entries) < len(log) and identity not in log[-1].roster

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
            if self.rng.random() < 0.3:
                self.cluster.at(self.rng.random() * TIMEOUT_S, self.haunt, node)

    def haunt(self, node):
        """The operator was wrong: the peer is not gone for good."""
        is_down = node.evicted and node.machine is None
        if is_down and self.cluster.now < CHAOS_S and self.is_within_reach(node, node.store):
            self.cluster.start(node)

    def back_up(self, node):
        self.backups[node.rank] = copy.deepcopy(node.store)

    def restore(self, node):
        cluster, backup = self.cluster, self.backups.get(node.rank)
        if backup is None:
            self.back_up(node)
        elif self.survivors_hold_the_log(node) and self.is_within_reach(node, backup):
            is_noticed = self.rng.random() < 0.5 or not self.has_witness(node, backup)
            cluster.restore(node, backup, is_noticed)
            node.store.full, node.store.fates = False, []
            if is_noticed:
                self.restart_later(node)
                return
            cluster.relist(node)
            cluster.start(node)
            assert cluster.run(
                TIMEOUT_S,
                lambda: node.store.hard_state.identity != backup.hard_state.identity or node.machine.evicted,
            ), "a folder from a backup went unnoticed"

    def is_within_reach(self, node, store):
        """Whether the folder's log has another member that still is one. Else it may begin a second group."""
        if not store.entries or not self.has_grown():
            return True
        stayers = [other for other in self.cluster.members() if other is not node and not is_leaving(other)]
        return any(other.store.hard_state.identity in store.entries[-1].roster for other in stayers)

    def has_witness(self, node, backup):
        """Whether the others have all seen the folder's later state, and will be heard at once."""
        cluster = self.cluster
        return not (cluster.cuts or cluster.loss or cluster.straggling or self.is_corrupt) and all(
            other.machine
            and not (other.evicted or other.stalled_until > cluster.now)
            and (heartbeat := other.machine.contacts.live(node.rank, cluster.now))
            and heartbeat.identity == backup.hard_state.identity
            and heartbeat.writes > backup.hard_state.writes
            for other in cluster.nodes
            if other is not node and (other.machine or not other.evicted)
        )

    def ask_eviction(self, node):
        members = (self.cluster.nodes[rank] for rank in node.machine.storage.members)
        gone = [other.rank for other in members if other.evicted and not other.has_left]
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

    def fail_writes(self, node):
        """Over the seeds, this strikes each write of an op, alone and with others."""
        node.store.fates = self.rng.choices(("ok", "lost", "ghost"), (3, 2, 1), k=6)
        if self.rng.random() < 0.7:
            self.set_lr(self.somebody())

    def patience_s(self, timeouts):
        """Slow peers may have many steps to compute again."""
        replay_s = 9 * max(node.shard_s for node in self.cluster.nodes) * self.is_corrupt
        return timeouts * TIMEOUT_S + 400 * (self.slowest_s + replay_s)

    def comes_true(self, condition):
        """A slow peer's replay of a long stretch gets a second allowance."""
        cluster = self.cluster
        return cluster.run(self.patience_s(40), condition) or (
            any(node.machine.phase is Phase.REPLAYING for node in cluster.members())
            and cluster.run(4 * self.patience_s(40), condition)
        )

    def heal(self):
        """With the faults gone, ops must commit, and all must train on and come to rest in one state."""
        cluster = self.cluster
        cluster.loss = cluster.straggling = 0
        cluster.cuts.clear()
        cluster.tap = lambda *_: True
        if cluster.fabric:
            cluster.fabric.failing = 0
        for node in cluster.nodes:
            node.store.full, node.store.fates = False, []
            if node.evicted and not node.misled:
                cluster.crash(node)
            self.restart(node)
        self.reintroduce()
        # An OP_INIT that is still undecided would undo the pause below.
        cluster.run(6 * TIMEOUT_S, lambda: not any(n.machine.agreement._pending for n in cluster.members()))
        self.insist(lambda node: self.ask_eviction(node) if node.store.entries else None)
        assert cluster.run(self.patience_s(40), lambda: not any(map(is_leaving, cluster.members()))), (
            "a peer neither leaves nor stays"
        )
        self.require_unaided_progress()
        if not cluster.longest_log():
            self.insist(lambda node: cluster.submit(node, Op.INIT, shards=3))
        for node in cluster.nodes:
            if node.evicted and self.has_grown():
                cluster.run(3 * TIMEOUT_S, lambda: all(n.machine.log.run for n in cluster.members()))
                cluster.run(TIMEOUT_S / 2)
            if node.evicted:
                self.return_after_eviction(node)
        self.replace_the_misled()
        self.insist(lambda node: cluster.submit(node, Op.SET_LR, rate=0.125))
        machines = [node.machine for node in cluster.members()]
        # A pause that has waited for a slow peer's start would undo the resume.
        cluster.run(
            self.patience_s(3), lambda: all(m.phase not in (Phase.STARTING, Phase.IDLE) for m in machines)
        )
        assert not cluster.reply_to(cluster.run_control(self.somebody(), "resume"), self.patience_s(3)).error
        goal = furthest(machines) + 3
        assert self.comes_true(lambda: all(self.has_reached(m, goal) for m in machines)), (
            "no progress after healing"
        )
        cluster.run_control(self.somebody(), "pause")

        def united():
            if not all(m.is_at_rest and not m.rounds.lost and m.replica.current for m in machines):
                return all(machine.phase is Phase.HALTED for machine in machines)
            is_audited = len(machines) == 1 or all(m.auditor.base.step == m.replica.step for m in machines)
            return is_audited and len({(m.replica.current.digest, m.log.tag) for m in machines}) == 1

        assert self.comes_true(united), "the peers did not come to rest in one state"
        assert self.is_corrupt or not any(m.auditor.alarm.epoch for m in machines), "a false alarm"

    def reintroduce(self):
        """Peers that have moved at once may fall into parts that do not dial each other. No gossip could join
        those, so the operator tells one where the others are."""
        cluster = self.cluster
        while strays := self.strays():
            cluster.crash(strays[0])
            cluster.relist(strays[0])
            cluster.start(strays[0])
            cluster.tally.update(reintroduced=1)

    def strays(self):
        first, *rest = self.cluster.members()
        linked = [first]
        for node in linked:
            linked += [
                o
                for o in rest
                if o not in linked and (node.dials(o) == o.address or o.dials(node) == node.address)
            ]
        return [node for node in rest if node not in linked]

    def has_reached(self, machine, goal):
        return (
            furthest([machine])
            >= min(goal, machine.log.end if machine.phase is Phase.STARTING else machine.replica.end)
            or machine.phase is Phase.HALTED
        )

    def require_unaided_progress(self):
        """Before any further op, which could hide a stuck round, but for an eviction that status asks for."""
        machines = [node.machine for node in self.cluster.members()]
        goal = furthest(machines) + 2

        def is_well(machine):
            return (
                not machine.log.run
                or machine.run_control.pause_at is not None
                or self.has_reached(machine, goal)
            )

        runs = {machine.log.run for machine in machines}
        if self.cluster.run(
            self.patience_s(40), lambda: all(map(is_well, machines)) or runs != {m.log.run for m in machines}
        ):
            return
        waits = [training.wait for m in machines if (training := m.status(self.cluster.now).training)]
        advised = [rank for wait in waits if "must be evicted" in wait.cause for rank in wait.ranks]
        assert advised, "no progress once the faults were gone"
        for node in (self.cluster.nodes[rank] for rank in advised):
            self.cluster.crash(node)
            node.evicted = True
        self.insist(self.ask_eviction)
        self.require_unaided_progress()

    def return_after_eviction(self, node):
        cluster = self.cluster
        if (
            node.misled
            or node.has_left
            or not any(node.store.hard_state.identity in entry.roster for entry in cluster.longest_log())
        ):
            return
        cluster.relist(node)
        cluster.start(node)
        # A folder that was evicted before it was ever admitted may have joined afresh since.
        if node.store.hard_state.identity in cluster.longest_log()[-1].roster:
            node.evicted = False
            return
        earlier = node.store.hard_state.identity
        assert cluster.run(
            3 * TIMEOUT_S, lambda: node.machine.evicted or node.store.hard_state.identity != earlier
        ), "an evicted peer was not told so"
        # One that never learnt of its admission may become somebody else first, as on an empty folder.
        if not node.machine.evicted:
            node.evicted = False
            return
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

    def fitness(self, node):
        """To take a request."""
        is_member = node.rank in node.machine.storage.members
        return not is_leaving(node), len(node.store.entries), is_member, self.rng.random()

    def insist(self, send):
        """A request may meet the last stragglers and stalls, but not for ever."""
        cluster = self.cluster
        for _ in range(6):
            node = max(cluster.members(), key=self.fitness)
            request = send(node)
            if not request or not (error := cluster.reply_to(request, 6 * TIMEOUT_S).error):
                return
            cluster.run(0.3)
        assert self.follow_advice(error, send), f"an op never commits after healing: {error}"
        self.insist(send)

    def follow_advice(self, refusal, send):
        """Return whether it has led to a member that must be evicted too."""
        cluster = self.cluster
        for rank in re.findall(r"rank (\d+) holds a promise", refusal)[:1]:
            refusal = cluster.reply_to(send(cluster.nodes[int(rank)]), 6 * TIMEOUT_S).error
        advised = [cluster.nodes[int(rank)] for rank in re.findall(r"rank (\d+) knows of an op", refusal)]
        for node in advised:
            cluster.crash(node)
            node.evicted = True
        if advised:
            self.insist(self.ask_eviction)
        return bool(advised)


def is_leaving(node):
    entries = node.machine.log.entries if node.machine else node.store.entries
    is_recorded = any(entry.leaver == node.store.hard_state.identity for entry in entries)
    return is_recorded or bool(node.machine and node.machine.contacts.own.is_leaving)


def furthest(machines):
    """A peer that is still starting a new run has the step of the old one."""
    return max(m.log.init.step if m.phase is Phase.STARTING else m.replica.step for m in machines)


def main(first, count):
    tally = Counter()
    for seed in range(first, first + count):
        try:
            cluster = Chaos(seed).play()
        except Exception:
            print(f"seed {seed}: {traceback.format_exc().splitlines()[-1]}", flush=True)
            tally["failed"] += 1
            continue
        tally.update(clean=1, ops=len(cluster.acknowledged), **cluster.tally)
        for word in (
            "covering",
            "copied",
            "timed out",
            "going back",
            "repaired",
            "unaudited",
            "backup",
            "standing",
        ):
            tally[word] += sum(word in note for node in cluster.nodes for note in node.notes)
    print(dict(tally))
    return bool(tally["failed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
