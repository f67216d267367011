"""Joins, leaves, splits by speed and the carrier, in named scenarios of the simulated cluster."""

import copy
import itertools
from unittest.mock import Mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mesh.errors import MeshError
from mesh.exchange import totals
from mesh.exchange.balance import Offer, assign, would_help
from mesh.exchange.interface import Path
from mesh.limits import MAX_PEERS
from mesh.log import ControlLog, Entry
from mesh.messages import Chunk, Gradients, Pace, Phase
from mesh.ops import Op
from mesh.state.replica import Replica
from tests.support.carrier import ToyCarrier
from tests.support.cluster import SLICED, TIMEOUT_S, Cluster
from tests.support.toy import LoopToy, Toy


def started(peers, shards=8, shard_s=0.0, **settings):
    cluster = Cluster(0, peers, **settings)
    cluster.step_s, cluster.newcomers_shard_s = 0.01 if shard_s else 0.04, shard_s
    for node in cluster.nodes:
        node.shard_s = shard_s
    assert not cluster.reply_to(cluster.submit(cluster.nodes[0], Op.INIT, shards=shards)).error
    cluster.run(3)
    return cluster, cluster.nodes


def longest_pause(cluster, node, until, seconds=30):
    times, replica = {}, node.machine.replica
    assert cluster.run(seconds, lambda: times.setdefault(replica.step, cluster.now) and until())
    return max(later - earlier for earlier, later in itertools.pairwise([*times.values(), cluster.now]))


def shares(node):
    return [end - first for first, end in node.machine.rounds.assignment.spans.values()]


def notes(cluster):
    return [note for node in cluster.nodes for note in node.notes]


@pytest.mark.parametrize("peers", [1, 2, 3])
@pytest.mark.parametrize(("width", "toy"), [(1, Toy), (SLICED, Toy), (SLICED, LoopToy)])
def test_the_others_train_on_while_a_newcomer_copies_for_long(peers, width, toy):
    cluster, nodes = started(peers, shard_s=0.02, width=width, toy=toy)
    cluster.reply_to(cluster.join(nodes[0]))
    nodes[-1].durations = {"loading": 3 * TIMEOUT_S}
    pause_s = longest_pause(cluster, nodes[0], lambda: sum(nodes[-1].machine.rounds.steps.values()) > 5)
    assert pause_s < 0.6 * TIMEOUT_S and len(shares(nodes[0])) == peers + 1
    assert not any(word in note for note in notes(cluster) for word in ("timed out", "going back"))


def test_the_others_wait_for_a_newcomer_that_holds_too_much_and_count_no_timeout(monkeypatch):
    monkeypatch.setattr(totals, "_MOST_BYTES", 0)
    cluster, nodes = started(2)
    cluster.reply_to(cluster.join(nodes[0]))
    nodes[2].durations = {"loading": 5 * TIMEOUT_S}
    assert longest_pause(cluster, nodes[1], lambda: len(shares(nodes[1])) == 3) > 2 * TIMEOUT_S
    assert nodes[1].machine.replica.step - nodes[2].machine.replica.landed < 24
    assert not nodes[1].machine.rounds.timer.timeouts


def test_a_peer_that_is_far_behind_does_not_wait_for_a_state_that_a_begun_step_has_spoilt():
    """The donor has begun its step while it fed a follower, which then comes back on an empty folder."""
    cluster, nodes = started(1, shard_s=0.02, toy=LoopToy, width=600, recomputing=0.01)
    cluster.reply_to(cluster.join(nodes[0]))
    nodes[1].durations, donor = {"loading": 5 * TIMEOUT_S}, nodes[0].machine
    assert cluster.run(5, lambda: nodes[1].thread)
    cluster.run(3)
    assert cluster.run(1, lambda: donor.replica.is_past_first_round)
    cluster.wipe(nodes[1])
    nodes[1].durations, nodes[0].stalled_until = {}, cluster.now + TIMEOUT_S / 4
    cluster.start(nodes[1])
    assert cluster.run(60, lambda goal=donor.replica.step + 5: donor.replica.step > goal)


def test_a_peer_that_is_unsettled_alone_gets_its_partners_digest():
    cluster, nodes = started(2)
    nodes[1].machine.auditor.settled = False
    assert cluster.run(3, lambda: nodes[1].machine.auditor.settled)


def test_all_whose_gradients_are_in_a_total_become_the_followers_sources():
    cluster, nodes = started(2, cover=True, audit_s=1000)
    cluster.reply_to(cluster.join(nodes[0]))
    cluster.tap = lambda _, receiver, message: receiver != 2 or type(message) is not Gradients
    assert cluster.run(5, lambda: nodes[2].machine.replica.step > nodes[2].machine.replica.landed > 0)
    assert nodes[2].machine.auditor.sources == {0, 1}


def test_a_newcomer_that_dies_or_is_cut_off_holds_nobody_up():
    cluster, nodes = started(2)
    cluster.cuts = {(1, 2), (2, 1)}
    cluster.reply_to(cluster.join(nodes[0]))
    cluster.run(TIMEOUT_S)
    assert not cluster.reply_to(cluster.submit(nodes[0], Op.SET_LR, rate=0.25)).error
    assert nodes[0].machine.storage.members == [0, 1]
    cluster.cuts, cluster.tap = set(), lambda _, __, message: type(message) is not Chunk
    assert cluster.run(5, lambda: nodes[2].machine.phase is Phase.COPYING)
    cluster.crash(nodes[2])
    assert longest_pause(cluster, nodes[0], lambda end=cluster.now + 5: cluster.now > end) < TIMEOUT_S / 4


@pytest.mark.parametrize(("width", "toy"), [(1, Toy), (SLICED, Toy), (SLICED, LoopToy)])
def test_peers_leave_without_a_timeout_and_no_step_is_taken_twice(width, toy):
    cluster, nodes = started(4, width=width, toy=toy, audit_s=1000)
    requests = [cluster.leave(node) for node in nodes[:2]]
    assert not any(cluster.reply_to(request, 10).error for request in requests)
    assert not cluster.reply_to(cluster.leave(nodes[3])).error
    last = nodes[2].machine
    assert (last.storage.members, last.rounds.timer.timeouts, last.replica.jumps) == ([2], 0, 1)


@pytest.mark.parametrize(
    ("seed", "width", "toy", "pauses"),
    [
        (275, 1, LoopToy, False),
        (429, SLICED, Toy, False),
        (535, 1, Toy, False),
        (1139, 1, LoopToy, False),
        (100141, SLICED, Toy, True),
        (100203, 1, Toy, True),
        (100801, SLICED, Toy, True),
        (101421, SLICED, Toy, True),
        (202127, 1, LoopToy, True),
    ],
)
def test_a_join_among_preempted_peers_costs_no_timeout(seed, width, toy, pauses):
    """In these, a peer passes a round without sending to one that counts on it, and may then pause."""
    cluster = Cluster(seed, 3, width, toy=toy)
    cluster.step_s, cluster.latency_s, rng, nodes = 0.005, 0.002, cluster.rng, cluster.nodes

    def preempt():
        node = rng.choice(nodes)
        node.stalled_until = max(node.stalled_until, cluster.now + 0.04 * rng.random())
        cluster.at(0.01, preempt)

    preempt()
    cluster.reply_to(cluster.submit(nodes[0], Op.INIT, shards=8))
    cluster.reply_to(cluster.join(nodes[0]))
    if pauses:
        assert cluster.run(20, lambda: not nodes[3].machine.contacts.own.is_spare)
        assert not cluster.reply_to(cluster.run_control(nodes[rng.randrange(3)], "pause")).error
        cluster.run(1.3 * TIMEOUT_S)
    else:
        assert cluster.run(20, lambda: sum(nodes[3].machine.rounds.steps.values()) > 5)
    assert not [note for note in notes(cluster) if "timed out" in note]


@pytest.mark.parametrize("seed", range(24))
def test_without_a_fault_no_change_of_members_or_speeds_costs_a_timeout(seed):
    toy, width = (Toy, LoopToy)[seed % 2], (1, SLICED, SLICED)[seed % 3]
    cluster = Cluster(seed, 1 + seed % 4, width, toy=toy, carries=seed % 5 == 0, balances=True)
    rng = cluster.rng
    cluster.reply_to(cluster.submit(cluster.nodes[0], Op.INIT, shards=rng.randint(2, 9)))
    for _ in range(6):
        cluster.run(rng.random() * 2)
        node = rng.choice(
            [node for node in cluster.members() if node.machine.contacts.is_admitted(node.rank)]
        )
        node.shard_s = rng.choice((0, 0.02))
        is_join = len(node.machine.storage.members) < rng.randint(2, 5)
        assert not cluster.reply_to(cluster.join(node) if is_join else cluster.leave(node), 20).error
        if not is_join:
            cluster.crash(node)
    assert not [note for note in notes(cluster) if "timed out" in note or "going back" in note]


@pytest.mark.parametrize("shares_memory", [False, True])
def test_a_paused_group_takes_a_join_and_a_leave(shares_memory):
    cluster, nodes = started(2, shares_memory=shares_memory)
    cluster.reply_to(cluster.run_control(nodes[0], "pause"))
    cluster.reply_to(cluster.join(nodes[0]))
    assert cluster.run(3, lambda: len(shares(nodes[0])) == 3)
    for node in nodes[:2]:
        cluster.reply_to(cluster.run_control(node, "task"), 30)
        assert not cluster.reply_to(cluster.leave(node)).error
    assert nodes[2].machine.replica.step == nodes[1].machine.replica.step


@pytest.mark.parametrize("peers", [1, 2])
def test_backups_of_all_the_first_peers_follow_those_who_have_joined_since(peers):
    cluster, nodes = started(peers)
    backups = [copy.deepcopy(node.store) for node in nodes]
    cluster.reply_to(cluster.join(nodes[0]))
    cluster.run(2)
    assert not cluster.reply_to(cluster.submit(nodes[-1], Op.SET_LR, rate=0.25)).error
    for node, backup in zip(nodes[:peers], backups, strict=True):
        cluster.restore(node, backup, is_noticed=True)
    for node in nodes[:peers]:
        cluster.start(node)
    assert cluster.run(5, lambda: all(nodes[-1].machine.contacts.is_admitted(rank) for rank in range(peers)))


def test_of_two_that_leave_at_once_one_stays():
    cluster, nodes = started(2)
    errors = [cluster.reply_to(request, 10).error for request in [cluster.leave(node) for node in nodes]]
    assert sorted(map(bool, errors)) == [False, True]
    (stayer,) = cluster.members()
    assert cluster.run(3, lambda goal=stayer.machine.replica.step + 5: stayer.machine.replica.step > goal)


def test_a_lone_founder_hands_over_to_a_slow_spare():
    cluster, nodes = started(1, shard_s=0.01, balances=True)
    cluster.newcomers_shard_s = 0.2
    cluster.reply_to(cluster.join(nodes[0]))
    cluster.run(30)
    assert nodes[1].machine.contacts.own.is_spare and not nodes[0].machine.rounds.steps[Path.ALL_GATHER]
    reached = nodes[0].machine.replica.step
    assert nodes[1].machine.replica.step > reached / 2
    assert not cluster.reply_to(cluster.leave(nodes[0]), 30).error
    assert cluster.run(10, lambda: nodes[1].machine.replica.step > reached + 2)


def test_the_first_member_leads_after_the_end_even_as_a_spare():
    cluster = Cluster(0, 2, balances=True)
    slow, quick = cluster.nodes
    cluster.step_s, slow.shard_s, quick.shard_s = 0.01, 0.2, 0.01
    cluster.submit(slow, Op.INIT, shards=4, end=200)
    assert cluster.run(30, lambda: slow.machine.phase is Phase.STANDBY and shares(quick) == [4])
    assert (slow.machine.leads, quick.machine.leads) == (False, True)
    assert cluster.run(60, lambda: all(node.machine.status(cluster.now).is_over for node in cluster.nodes))
    assert (slow.machine.leads, quick.machine.leads) == (True, False)


def test_a_runs_end_does_not_wait_for_a_newcomer_that_was_never_admitted():
    cluster, (first, second) = started(2)
    # The newcomer will reach its sponsor alone, and gets no state.
    cluster.cuts = {(1, 2), (2, 1)}
    cluster.tap = lambda _sender, _receiver, message: type(message) is not Chunk
    assert not cluster.reply_to(cluster.join(first)).error
    assert not cluster.reply_to(cluster.submit(second, Op.INIT, shards=8, end=20)).error
    assert cluster.run(10, lambda: first.machine.status(cluster.now).is_over)
    assert first.machine.storage.members == [0, 1]
    assert first.machine.contacts.live(2, cluster.now).progress.base_step < 20


def test_a_spare_takes_over_under_cover():
    cluster, nodes = started(2, shard_s=0.01, balances=True, cover=True)
    nodes[1].shard_s = 0.2
    assert cluster.run(30, lambda: nodes[1].machine.phase is Phase.STANDBY)
    cluster.run(10)
    reached = nodes[0].machine.replica.step
    cluster.crash(nodes[0])
    assert nodes[1].machine.replica.step > reached - 50
    assert cluster.run(200, lambda: nodes[1].machine.replica.step > reached)


@pytest.mark.parametrize("width", [1, SLICED])
def test_the_split_follows_a_slow_peer_and_settles(width):
    cluster, nodes = started(3, shards=9, shard_s=0.03, width=width, balances=True)
    nodes[1].shard_s = 0.12
    assert cluster.run(10, lambda: all(shares(node) == [4, 1, 4] for node in nodes))
    assert not cluster.run(20, lambda: shares(nodes[0]) != [4, 1, 4])
    nodes[1].shard_s = 0.03
    assert cluster.run(10, lambda: all(shares(node) == [3, 3, 3] for node in nodes))
    assert not notes(cluster)


@pytest.mark.parametrize("toy", [Toy, LoopToy])
def test_rounds_return_to_the_carrier_after_every_kind_of_change(toy):
    cluster, nodes = started(3, width=600, toy=toy, carries=True, cover=True)

    def carries():
        machines = [node.machine for node in cluster.members() if node.machine]
        goals = [machine.rounds.steps[Path.CARRIED] + 3 for machine in machines]
        return cluster.run(
            20,
            lambda: all(m.rounds.steps[Path.CARRIED] > goal for m, goal in zip(machines, goals, strict=True)),
        )

    tickets = len(cluster.fabric.connections)
    assert not cluster.reply_to(cluster.submit(nodes[1], Op.SET_LR, rate=0.25)).error
    assert carries() and len(cluster.fabric.connections) == tickets == 1
    cluster.crash(nodes[0])
    assert carries()
    cluster.start(nodes[0])
    assert carries()
    cluster.reply_to(cluster.join(nodes[1]))
    assert carries() and not cluster.reply_to(cluster.leave(nodes[2])).error and carries()


def test_a_step_counts_as_carried_if_any_of_its_rounds_was():
    cluster, nodes = started(2, width=600, toy=LoopToy, carries=True)
    machine, carried = nodes[0].machine, set()
    cluster.reply_to(cluster.run_control(nodes[0], "pause"))
    before, apply = machine.rounds.steps[Path.CARRIED], machine.rounds.carried.carrier.apply
    machine.rounds.carried.carrier.apply = lambda step: carried.add(step) or apply(step)
    cluster.reply_to(cluster.run_control(nodes[0], "task"), 60)
    assert machine.rounds.steps[Path.CARRIED] - before == len(carried) > 20


def test_a_carrier_that_cannot_connect_is_named_and_training_goes_on():
    cluster = Cluster(0, 2, carries=True)
    cluster.fabric.failing = 1
    cluster.submit(cluster.nodes[0], Op.INIT, shards=2)
    cluster.run(20)
    machine = cluster.nodes[0].machine
    assert "no route" in machine.status(cluster.now).troubles[0] and machine.replica.step > 100
    assert len(cluster.fabric.connections) < 10


def test_a_ticket_that_cannot_be_made_is_named_and_training_goes_on(monkeypatch):
    monkeypatch.setattr(ToyCarrier, "new_ticket", attempts := Mock(side_effect=MeshError("no interface")))
    cluster, nodes = started(2, carries=True)
    cluster.run(20)
    assert "no interface" in nodes[0].machine.status(cluster.now).troubles[0]
    assert nodes[0].machine.replica.step > 100 and attempts.call_count < 10


def test_the_carrier_waits_for_a_partner_that_computes_for_long():
    cluster, nodes = started(2, width=600, carries=True)
    steps = nodes[0].machine.rounds.steps
    # By degrees, or it would count as stuck.
    for timeouts in (0.5, 1, 2, 4, 8, 16):
        nodes[1].durations, goal = {"computing": timeouts * TIMEOUT_S}, steps[Path.CARRIED] + 3
        assert cluster.run(100, lambda goal=goal: steps[Path.CARRIED] >= goal)
    assert not notes(cluster)


PACES = st.builds(Pace, st.floats(0, 10), st.floats(0, 1), st.floats(0, 10), st.booleans())


@given(st.integers(1, 40), st.lists(st.tuples(st.none() | PACES, st.booleans()), min_size=1, max_size=7))
def test_any_offers_give_spans_that_tile_the_shards(shards, declared):
    offers = tuple(Offer(2 * place, *each) for place, each in enumerate(declared))
    assignment = assign(shards, offers, 0)
    bounds = [bound for span in assignment.spans.values() for bound in span]
    assert (
        bounds[0] == 0
        and bounds[-1] == shards
        and bounds == sorted(bounds)
        and bounds[1:-1:2] == bounds[2::2]
    )
    assert all(assignment.spans[rank][0] == assignment.spans[rank][1] for rank in assignment.retiring)


@given(st.integers(3, 14), st.lists(st.floats(0.1, 2), min_size=3, max_size=3))
def test_the_split_is_near_the_best_of_all(shards, times):
    def step_s(counts):
        return max(count * seconds for count, seconds in zip(counts, times, strict=True))

    spans = assign(shards, tuple(Offer(rank, Pace(s)) for rank, s in enumerate(times)), 0).spans.values()
    splits = (c for c in itertools.product(range(shards + 1), repeat=3) if sum(c) == shards)
    assert step_s([end - first for first, end in spans]) <= 1.3 * min(map(step_s, splits))


def test_on_a_slow_link_only_a_far_slower_peer_is_left_out():
    def retiring(slowest_s):
        paces = [Pace(seconds, 0.002, 0.5) for seconds in (0.004, 0.009, slowest_s)]
        return assign(3, tuple(Offer(rank, pace) for rank, pace in enumerate(paces)), 0).retiring

    assert not retiring(0.02) and 2 in retiring(0.04)


def test_a_spare_enters_unless_it_is_known_to_be_too_slow():
    quick = [Offer(0, Pace(0.01, is_alone=True))]
    assert would_help(4, quick, Offer(1, None)) and would_help(4, [Offer(0, None)], Offer(1, Pace(9)))
    assert would_help(4, quick, Offer(1, Pace(0.015))) and would_help(16, quick, Offer(1, Pace(0.04)))
    assert not would_help(4, quick, Offer(1, Pace(0.04)))
    assert not would_help(16, [Offer(0, Pace(0.01, 0, 1, True))], Offer(1, Pace(0.04, 0, 1)))


@given(st.integers(1, 40), st.lists(PACES, min_size=2, max_size=7))
@example(9, [Pace(0.004, 0.045, 0.027), Pace(0.0135, 0.031, 0.084), Pace(0.0019, 0.003, 0.106)])
def test_no_spare_enters_only_to_be_sent_out_again(shards, paces):
    own, *others = offers = tuple(Offer(rank, pace) for rank, pace in enumerate(paces))
    assert not (would_help(shards, others, own) and 0 in assign(shards, offers, 0).retiring)


def test_ranks_are_given_again_only_once_all_have_been_used():
    full = tuple(range(1, MAX_PEERS + 1))
    log = ControlLog([Entry(Op.INIT, roster=(1, 0))])
    assert log.free_rank() == 2
    log.append(Entry(Op.ROSTER, roster=full))
    assert log.free_rank() is None
    for gone in ({9}, {9, 3}):
        log.append(Entry(Op.ROSTER, roster=tuple(0 if who - 1 in gone else who for who in full)))
    assert log.free_rank() == 9
    log.append(Entry(Op.ROSTER, roster=log.roster, joiner=9))
    assert log.free_rank() == 3


@pytest.mark.parametrize("toy", [Toy, LoopToy])
def test_a_loops_gradients_from_before_a_rate_for_their_own_step_are_void(toy):
    """They may still be on their way from before the group went back."""
    log = ControlLog([Entry(Op.INIT)])
    earlier, replica = log.tag, Replica(toy(), log)
    log.append(Entry(Op.SET_LR, 5))
    assert [replica.accepts(earlier, step) for step in (4, 5, 6)] == [True, toy is Toy, False]
