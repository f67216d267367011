"""The real state machine in a simulated cluster: random seeds, planted bugs and named scenarios."""

import pytest

from mesh.control.agreement import Agreement
from mesh.control.heartbeats import Heartbeats
from mesh.core.position import Position
from mesh.core.recovery import Recovery
from mesh.core.standby import Standby
from mesh.errors import BadMessage, OutOfStep
from mesh.exchange.rounds import Rounds
from mesh.exchange.totals import Feeder
from mesh.messages import Gradients, Phase
from mesh.ops import Op
from mesh.state.replica import Replica
from mesh.state.transfer import Transfer
from tests.support.chaos import Chaos
from tests.support.cluster import SLICED, TIMEOUT_S, Cluster
from tests.support.invariants import plant
from tests.support.toy import ValidatedToy


@pytest.mark.parametrize("first", range(0, 400, 40))
def test_random_faults_never_split_the_group(first):
    for seed in range(first, first + 40):
        print(f"replay with: python -m tests.support.chaos {seed} 1")
        assert Chaos(seed).play().acknowledged


@pytest.mark.parametrize("seed", [11509, 17915, 19653, 20699, 22719, 46007, 46736, 81211])
def test_seeds_that_reach_rare_cases(seed):
    assert Chaos(seed).play().acknowledged


BUGS = {
    "passing a promised step": (Position, "set_limits", "parts.agreement.hold", "self.limit"),
    "committing without every promise": (Agreement, "_decide", "if not lacking:", "if len(lacking) < 2:"),
    "promising a step that has begun": (Agreement, "_promise", "frontier > entry.step", "False"),
    "promising a step that is being computed": (Replica, "run_alone", "self.step + count", "self.step"),
    "a double promise": (Agreement, "_promise", "self._free_for(entry.roster)", "True"),
    "a promise that is not durable": (Agreement, "_promise", "storage.keep(", "storage.believe("),
    "an early acknowledgement": (Agreement, "_receipt", "if not unconfirmed:", "if True:"),
    "acknowledging what is not on disk": (Agreement, "_receipt", "heartbeat.stored", "heartbeat.length"),
    "an older rate that wins": (Agreement, "_propose", "log.rate_floor", "0"),
    "taking gradients of another history": (Rounds, "take", "gradients.tag == log.tag", "True"),
    "never asking for lost gradients": (Rounds, "_wait", "self._resend(self.missing)", "pass"),
    "never welcoming a peer back": (Rounds, "welcome", "self.lost.remove(rank)", "pass"),
    "believing only older beacons": (Heartbeats, "hear", "<= earlier.sequence", "> earlier.sequence"),
    "trusting a folder from a backup": (Heartbeats, "hear", "heartbeat.restored ==", "None =="),
    "a total of another round": (Feeder, "feed", "serial, replica.step,", "serial + 1, replica.step + 1,"),
    "never coming out of standby": (Standby, "_enter", "is_spare=False", "is_spare=True"),
    "offering an unaudited state": (Transfer, "serve", "auditor.base, 0", "self._replica.snapshot(), 0"),
}
#: Seeds that are tried first, for the bugs that few seeds catch. A stale one only costs time.
LIKELY_SEEDS = {
    "passing a promised step": [34],
    "promising a step that has begun": [20],
    "promising a step that is being computed": [94],
    "taking gradients of another history": [24],
    "never asking for lost gradients": [178],
    "never welcoming a peer back": [31],
    "trusting a folder from a backup": [264],
    "offering an unaudited state": [23],
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_simulator_catches_a_planted_bug(monkeypatch, bug):
    plant(monkeypatch, *BUGS[bug])
    with pytest.raises((AssertionError, BadMessage, OutOfStep)):
        for seed in (*LIKELY_SEEDS.get(bug, ()), *range(2000)):
            Chaos(seed).play()


def started(peers, shards=4, **settings):
    cluster = Cluster(0, peers, **settings)
    assert not cluster.reply_to(cluster.submit(cluster.nodes[0], Op.INIT, shards=shards)).error
    cluster.run(1)
    return cluster, [node.machine for node in cluster.nodes]


@pytest.mark.parametrize("is_planted", [False, True])
def test_a_peer_does_not_rest_at_a_wrong_early_stop_though_nobody_hears_it(monkeypatch, is_planted):
    """Few seeds come here, so the planted bug is shown to matter on the spot."""
    if is_planted:
        plant(monkeypatch, Recovery, "keep_up", "replica.step >= replica.early_end", "False")
    cluster = Cluster(0, 2, toy=ValidatedToy, cover=True)
    cluster.submit(cluster.nodes[0], Op.INIT, shards=4)
    replica = cluster.nodes[1].machine.replica
    assert cluster.run(5, lambda: replica.step == 5)
    cluster.cuts, replica.validator.end = {(1, 0)}, 5
    assert cluster.run(10, lambda: replica.step > 5) != is_planted


def test_a_resumed_round_is_neither_recomputed_nor_applied_twice():
    cluster, machines = started(2)
    cluster.tap = lambda sender, receiver, message: type(message) is not Gradients
    cluster.run(3.5 * TIMEOUT_S)
    for machine in machines:
        page = machine.replica.page
        assert (page.err, page.pending, page.round) == (1, 1, machine.replica.step + 1)
        assert machine.rounds.timer.timeouts == 3
    cluster.tap = lambda *_: True
    assert cluster.run(10, lambda: not any(machine.replica.page.err for machine in machines))
    for machine in machines:
        computed = machine.replica.program.computed
        assert (
            len(computed) == len(set(computed)) and sum(machine.rounds.steps.values()) == machine.replica.step
        )


def test_each_peer_computes_only_its_own_shards():
    _, machines = started(3, shards=8)
    owned = [{node for _, node in machine.replica.program.computed} for machine in machines]
    assert owned == [{(0, 2)}, {(2, 4), (4, 5)}, {(5, 6), (6, 8)}]


@pytest.mark.parametrize("peers", [2, 3, 8])
def test_a_peer_sends_under_twice_the_model_and_begins_before_its_pass_ends(peers):
    cluster, machines = started(peers, shards=peers, width=SLICED)
    sent, early, first = [], [], machines[0].replica.step

    def tap(sender, _, message):
        if sender == 0 and type(message) is Gradients:
            sent.append(message)
            early.append(machines[0].activity.name.startswith("computing"))
        return True

    cluster.tap = tap
    assert cluster.run(20, lambda: machines[0].replica.step > first + 11)
    size = (
        sum(len(gradients.payload) for gradients in sent if first < gradients.step <= first + 10)
        / 10
        / (4 * SLICED)
    )
    assert size == pytest.approx(2 * (peers - 1) / peers, rel=0.02) and any(early)


def test_going_back_to_whole_slots_needs_no_timeout():
    cluster, machines = started(4, width=SLICED)
    for turn in range(40):
        assert not cluster.reply_to(cluster.submit(cluster.nodes[turn % 4], Op.SET_LR, rate=turn)).error
        cluster.run(0.3 * cluster.rng.random())
    assert not any(machine.rounds.timer.timeouts for machine in machines)


@pytest.mark.parametrize("width", [1, SLICED])
@pytest.mark.parametrize("stalled", [False, True])
@pytest.mark.parametrize("victim", range(3))
def test_cover_begins_within_twice_the_timeout(victim, stalled, width):
    cluster, machines = started(3, cover=True, width=width)
    if stalled:
        cluster.nodes[victim].stalled_until = cluster.now + 100
    else:
        cluster.crash(cluster.nodes[victim])
    goal = machines.pop(victim).replica.step + 3
    assert cluster.run(2 * TIMEOUT_S, lambda: all(machine.replica.step >= goal for machine in machines))


def test_entries_that_arrive_together_are_ordered_by_rank():
    cluster, machines = started(3)
    cluster.reply_to(cluster.run_control(cluster.nodes[0], "pause"))
    requests = [cluster.submit(cluster.nodes[rank], Op.SET_LR, rate=rank) for rank in (2, 1)]
    assert not any(cluster.reply_to(request).error for request in requests)
    assert [entry.request for entry in machines[0].log.entries[1:]] == requests[::-1]


def test_a_second_eviction_does_not_remove_the_peer_that_joined_afresh():
    cluster, machines = started(3)
    cluster.crash(cluster.nodes[2])
    cluster.nodes[2].evicted = True
    requests = [cluster.submit(node, Op.ROSTER, evict=[2]) for node in cluster.nodes[:2]]
    cluster.reply_to(requests[0])
    cluster.wipe(cluster.nodes[2])
    cluster.start(cluster.nodes[2])
    assert "in the meantime" in cluster.reply_to(requests[1]).error
    assert cluster.run(5, lambda: machines[0].storage.members == [0, 1, 2])


def test_pause_stops_a_run_that_is_on_its_way_to_a_later_pause():
    cluster, machines = started(2)
    machines[0].resume("on", until=10**6)
    cluster.run(1)
    cluster.reply_to(cluster.run_control(cluster.nodes[1], "pause"))
    assert cluster.run(1, lambda: all(machine.phase is Phase.PAUSED for machine in machines))


@pytest.mark.parametrize("later_ops", [0, 2])
def test_a_newcomer_that_took_the_log_of_an_evicted_peer_is_told_so(later_ops):
    cluster, machines = started(3)
    survivor, zombie, newcomer = cluster.nodes
    length = len(machines[1].log)
    cluster.tap = lambda sender, receiver, message: sender != 1 or len(machines[1].log) == length
    cluster.submit(zombie, Op.SET_LR, rate=0.5)
    assert cluster.run(1, lambda: len(machines[1].log) > length)
    cluster.tap, cluster.cuts = lambda *_: True, {(0, 1), (1, 0), (0, 2), (2, 0)}
    cluster.crash(newcomer)
    zombie.evicted = newcomer.evicted = True
    assert not cluster.reply_to(cluster.submit(survivor, Op.ROSTER, evict=[1, 2])).error
    for _ in range(later_ops):
        assert not cluster.reply_to(cluster.submit(survivor, Op.SET_LR, rate=0.25)).error
    cluster.wipe(newcomer)
    cluster.start(newcomer)
    assert cluster.run(2, lambda: newcomer.misled)
    cluster.cuts.clear()
    assert cluster.run(2, lambda: newcomer.machine.evicted) and machines[0].storage.members == [0]


def test_a_device_that_is_always_wrong_halts_the_group():
    cluster, machines = started(2)
    cluster.states_must_be_right = False
    program = machines[1].replica.program
    honest = program._take
    program._take = lambda step, state: honest(step, state ^ 1)
    assert cluster.run(60, lambda: all(machine.phase is Phase.HALTED for machine in machines))
    assert "still differ" in machines[0].replica.fault


@pytest.mark.parametrize("seed", range(60))
def test_a_flipped_state_is_repaired_whenever_it_strikes(seed):
    cluster = Cluster(seed, 2 + seed % 3, SLICED if seed % 5 == 0 else 1, audit_s=(0.2, 5)[seed % 2])
    cluster.states_must_be_right, nodes, rng = False, cluster.nodes, cluster.rng
    assert not cluster.reply_to(cluster.submit(nodes[0], Op.INIT, shards=5, end=60)).error
    cluster.loss, cluster.duplication = rng.choice((0, 0.05)), rng.choice((0, 0.1))
    victim, step = rng.choice(nodes), rng.randint(1, 59)
    assert cluster.run(100, lambda: victim.machine.replica.step >= step)
    victim.machine.replica.program.state ^= 1

    def repaired():
        return all(node.machine.phase is Phase.FINISHED and cluster.state_is_right(node) for node in nodes)

    assert cluster.run(200, repaired)
    cluster.run(3)
    assert repaired() and all(f"repaired: rank {victim.rank} " in n.machine.auditor.verdict for n in nodes)
