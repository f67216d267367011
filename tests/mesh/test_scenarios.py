"""Named sequences of faults on the simulator, most of them in pairs that chance seldom brings."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mesh.messages import Heartbeat, Phase
from mesh.ops import Op
from mesh.page import STEPS_PER_TASK
from mesh.peers.net.directory import Directory
from mesh.peers.node.status import Reporter
from mesh.state import audit
from tests.support.cluster import SLICED, TICK_S, TIMEOUT_S, Cluster
from tests.support.invariants import plant

#: An audit interval that outlasts the scenario, as a large state's does.
SELDOM = 1000


def started(peers, end=None, paused=False, **settings):
    cluster = Cluster(0, peers, **settings)
    commit(cluster, cluster.nodes[0], Op.INIT, shards=4, end=end, paused=paused)
    cluster.run(0.3)
    return cluster, cluster.nodes


def commit(cluster, node, op, **fields):
    reply = cluster.reply_to(cluster.submit(node, op, **fields))
    assert not reply.error, reply.error
    return reply.result["step"]


def step(node):
    return node.machine.replica.step


def reach(cluster, node, goal):
    assert cluster.run(60, lambda: step(node) >= goal), f"rank {node.rank} is stuck at step {step(node)}"


def restart(cluster, node):
    cluster.crash(node)
    cluster.start(node)


def isolate(cluster, node):
    others = [other.rank for other in cluster.nodes if other is not node]
    cluster.cuts |= {link for rank in others for link in ((node.rank, rank), (rank, node.rank))}


def flip(cluster, node):
    cluster.states_must_be_right = False
    node.machine.replica.program.state ^= 1


def commit_unheard(cluster, origin):
    """All promise a set-lr, and its origin commits it, but is cut off before it can tell. Return its step."""
    length = len(origin.store.entries)
    cluster.tap = lambda sender, *_: sender != origin.rank or len(origin.store.entries) == length
    cluster.submit(origin, Op.SET_LR, rate=0.25)
    assert cluster.run(1, lambda: len(origin.store.entries) > length)
    cluster.tap = lambda *_: True
    isolate(cluster, origin)
    return origin.store.entries[-1].step


def promised_eviction(node, rank):
    return any(not promise.entry.roster[rank] for promise in node.store.hard_state.promises)


def halt_by_audit(cluster, node):
    """The node's device is wrong at every step until the group halts, and is then mended."""
    cluster.states_must_be_right, program = False, node.machine.replica.program
    honest = program._take
    program._take = lambda at, state: honest(at, state ^ 1)
    assert cluster.run(30, lambda: all(n.machine.phase is Phase.HALTED for n in cluster.nodes))
    program._take = honest


def assert_right_bits_or_a_halt(cluster):
    ends = Phase.FINISHED, Phase.HALTED
    assert cluster.run(60, lambda: all(node.machine.phase in ends for node in cluster.nodes))
    cluster.run(5 * TIMEOUT_S)
    finished = [node for node in cluster.nodes if node.machine.phase is Phase.FINISHED]
    wrong = [node.rank for node in finished if not cluster.state_is_right(node)]
    alarms = max(node.machine.auditor.alarm.epoch for node in cluster.nodes)
    assert not wrong, f"ranks {wrong} finished with wrong bits, after {alarms} alarms"


def verdicts(cluster):
    return sorted({note for node in cluster.nodes for note in node.notes if "repaired" in note})


def test_a_restart_does_not_spread_a_corrupt_state():
    """Rank 0 restarts before the next audit, and the only state ahead of it is a flipped one."""
    cluster, nodes = started(2, end=60, audit_s=SELDOM)
    reach(cluster, nodes[1], 15)
    flip(cluster, nodes[1])
    reach(cluster, nodes[0], 30)
    restart(cluster, nodes[0])
    assert_right_bits_or_a_halt(cluster)


def test_a_healed_partition_does_not_overwrite_the_correct_peer():
    """Rank 1 is flipped during a partition, and is ahead when it heals."""
    cluster, nodes = started(2, end=600, cover=True)
    isolate(cluster, nodes[1])
    reach(cluster, nodes[1], 50)
    flip(cluster, nodes[1])
    nodes[0].stalled_until = cluster.now + 1
    cluster.run(1)
    assert cluster.state_is_right(nodes[0]) and step(nodes[0]) + 1 < step(nodes[1])
    cluster.cuts.clear()
    assert_right_bits_or_a_halt(cluster)


def test_a_copy_does_not_outvote_the_correct_peer():
    """Rank 0 restarts beside a flipped rank 1, while the correct rank 2 is cut off."""
    cluster, nodes = started(3, end=120, cover=True)
    isolate(cluster, nodes[2])
    reach(cluster, nodes[1], 60)
    flip(cluster, nodes[1])
    restart(cluster, nodes[0])
    cluster.run(15)
    assert cluster.state_is_right(nodes[2])
    cluster.cuts.clear()
    cluster.run(10)
    assert not any("rank 2" in verdict for verdict in verdicts(cluster)), verdicts(cluster)
    assert_right_bits_or_a_halt(cluster)


def test_resuming_after_an_audit_halt_does_not_bless_the_disputed_state():
    """Both peers start again from the folder of the one whose device was wrong."""
    cluster, nodes = started(2, end=200)
    halt_by_audit(cluster, nodes[0])
    for node in nodes:
        node.machine.close(cluster.now)
        cluster.crash(node)
    # As OutDir.seed does.
    nodes[1].store.saved = dict(nodes[0].store.saved)
    for node in nodes:
        cluster.start(node)
    assert_right_bits_or_a_halt(cluster)


def test_an_evicted_peers_commit_does_not_fork_the_log_through_a_newcomer():
    """Rank 1 has promised to evict rank 3, whose unheard commit reaches a newcomer at rank 2."""
    cluster, (origin, member, newcomer, zombie) = started(4)
    commit_unheard(cluster, zombie)
    zombie.evicted, length = True, len(origin.store.entries)
    cluster.tap = lambda sender, *_: sender != 0 or len(origin.store.entries) == length
    cluster.submit(origin, Op.ROSTER, evict=[3])
    assert cluster.run(1, lambda: len(origin.store.entries) > length) and promised_eviction(member, 3)
    cluster.cuts -= {(2, 3), (3, 2)}
    cluster.wipe(newcomer)
    cluster.start(newcomer)
    cluster.run(TIMEOUT_S)
    cluster.tap = lambda *_: True
    cluster.crash(zombie)
    cluster.run(10 * TIMEOUT_S)
    assert member.store.entries == origin.store.entries


def test_a_hold_for_a_dead_origin_ends_or_names_it():
    """The origin may have committed, so the hold is needed even under cover."""
    cluster, nodes = started(3, cover=True)
    cluster.tap = lambda _, receiver, message: receiver != 2 or not getattr(message, "promises", ())
    cluster.submit(nodes[2], Op.SET_LR, rate=0.25, pinned=True, step=(held := step(nodes[2]) + 3))
    assert cluster.run(1, lambda: all(node.machine.phase is Phase.HOLDING for node in nodes))
    cluster.crash(nodes[2])
    cluster.run(30 * TIMEOUT_S)
    handshake = SimpleNamespace(remotes={}, shared=None, directory=Directory(0, [], ""))
    reporter = Reporter(0, 3, SimpleNamespace(trouble="", saved_step=None), handshake)
    status = reporter.fields(nodes[0].machine.status(cluster.now))
    shown = {key: status[key] for key in ("state", "trouble", "waiting_on", "covering")}
    assert step(nodes[0]) > held or 2 in shown["waiting_on"] or "rank 2" in str(shown["trouble"]), shown


def test_a_backup_with_a_commit_that_nobody_can_confirm_is_named_with_the_remedy():
    """Rank 0's first folder commits unheard. Its second is promised its admission, and may have committed."""
    cluster, (origin, holder) = started(2, cover=True)
    cluster.tap = lambda sender, _, message: sender or not getattr(message, "tail", ())
    cluster.submit(origin, Op.SET_LR, rate=0.25, pinned=True, step=step(origin) + 3)
    assert cluster.run(1, lambda: len(origin.store.entries) == 2)
    backup, cluster.tap = copy.deepcopy(origin.store), lambda sender, _, message: sender == 0
    cluster.wipe(origin)
    cluster.run(0.1)
    cluster.tap = lambda _, __, message: len(getattr(message, "promises", ())) < 2
    cluster.start(origin)
    assert cluster.run(2, lambda: [p.origin for p in holder.store.hard_state.promises] == [0, 0])
    cluster.restore(origin, backup, is_noticed=True)
    cluster.tap = lambda *_: True
    cluster.run(0.1)
    cluster.start(origin)
    cluster.run(10 * TIMEOUT_S)
    held, (trouble,) = step(holder), holder.machine.status(cluster.now).troubles
    assert "`mesh evict 0`" in trouble
    cluster.crash(origin)
    origin.evicted = True
    commit(cluster, holder, Op.ROSTER, evict=[0])
    reach(cluster, holder, held + 5)


def test_the_newest_rate_holds_after_a_rollback():
    """All restart from a checkpoint before the step of the first of two rates."""
    cluster, nodes = started(2, checkpoint_s=SELDOM)
    reach(cluster, nodes[0], 50)
    older = commit(cluster, nodes[0], Op.SET_LR, rate=0.25)
    for node in nodes:
        restart(cluster, node)
    newer = commit(cluster, nodes[0], Op.SET_LR, rate=0.125)
    reach(cluster, nodes[0], max(older, newer) + 5)
    assert nodes[0].machine.replica.page.lr == 0.125, f"older op at step {older}, newer at step {newer}"


def test_of_two_alarms_at_once_a_halt_reaches_every_peer():
    cluster, nodes = started(2)
    for node, strikes in zip(nodes, (0, 2), strict=True):
        auditor = node.machine.auditor
        auditor.alarm, auditor.settled = replace(auditor.alarm, strikes=strikes), not strikes
        auditor.sound("a mismatch", cluster.now)
    assert cluster.run(5 * TIMEOUT_S, lambda: all(node.machine.phase is Phase.HALTED for node in nodes))


def test_an_old_alarm_does_not_halt_a_later_run():
    """A peer restarts in the run after the one that an audit halted."""
    cluster, nodes = started(2)
    halt_by_audit(cluster, nodes[1])
    commit(cluster, nodes[0], Op.INIT, shards=4)
    cluster.run(2)
    assert all(node.machine.phase is Phase.RUNNING and cluster.state_is_right(node) for node in nodes)
    nodes[1].machine.close(cluster.now)
    restart(cluster, nodes[1])
    halted = cluster.run(5 * TIMEOUT_S, lambda: any(node.machine.replica.fault for node in nodes))
    assert not halted, [node.machine.replica.fault for node in nodes]
    reach(cluster, nodes[1], step(nodes[0]) + 5)


def test_a_folder_from_a_backup_is_not_trusted_with_its_promises():
    """Rank 1 is put back to before its promise, and would cover for the origin."""
    cluster, nodes = started(3, cover=True)
    backup = copy.deepcopy(nodes[1].store)
    promised = commit_unheard(cluster, nodes[0])
    cluster.run(0.3)
    cluster.crash(nodes[1])
    nodes[1].store, cluster.states_must_be_right = backup, False
    cluster.start(nodes[1])
    cluster.run(5 * TIMEOUT_S)
    assert cluster.state_is_right(nodes[1]), f"it promised step {promised}, and is at {step(nodes[1])}"


def test_an_origin_from_a_backup_does_not_hold_the_others():
    """Rank 0 is put back to before its proposal, so it can never withdraw it."""
    cluster, nodes = started(3, cover=True)
    backup = copy.deepcopy(nodes[0].store)
    cluster.submit(nodes[0], Op.SET_LR, rate=0.25)
    assert cluster.run(1, lambda: all(node.store.hard_state.promises for node in nodes))
    held = nodes[1].machine.agreement.hold
    cluster.crash(nodes[0])
    nodes[0].store = backup
    cluster.start(nodes[0])
    went_on = cluster.run(10 * TIMEOUT_S, lambda: all(step(node) > held + 5 for node in nodes[1:]))
    assert went_on, [(node.machine.phase.value, step(node)) for node in nodes]


@pytest.mark.parametrize("cause", ["missed the pause", "full disk"])
def test_an_acknowledged_resume_is_not_lost(cause):
    """The peer that takes it was down for the pause, or cannot store it and then crashes."""
    cluster, nodes = started(2)
    if cause == "missed the pause":
        cluster.crash(nodes[0])
        cluster.reply_to(cluster.run_control(nodes[1], "pause"))
        cluster.start(nodes[0])
        reply = cluster.reply_to(cluster.run_control(nodes[0], "resume"))
    else:
        cluster.reply_to(cluster.run_control(nodes[1], "pause"))
        nodes[0].store.full = True
        isolate(cluster, nodes[0])
        reply = cluster.reply_to(cluster.run_control(nodes[0], "resume"))
        cluster.crash(nodes[0])
        cluster.run(0.1)
        nodes[0].store.full = False
        cluster.cuts.clear()
        cluster.start(nodes[0])
    cluster.run(5 * TIMEOUT_S)
    phases = [node.machine.phase.value for node in nodes]
    assert reply.error or phases == ["running", "running"], phases


@pytest.mark.parametrize("op", [Op.SET_LR, Op.INIT], ids=lambda op: op.name)
def test_an_op_commits_among_slow_steps(op):
    """Each step takes one and a half timeouts."""
    cluster, nodes = started(2)
    for node in nodes:
        node.durations = {"computing": 1.5 * TIMEOUT_S}
    reach(cluster, nodes[0], step(nodes[0]) + 3)
    reply = cluster.reply_to(cluster.submit(nodes[0], op, rate=0.25, shards=4), 30 * TIMEOUT_S)
    assert not reply.error, reply.error


def test_a_task_that_is_resent_across_a_restart_runs_once():
    """The reply is lost as its peer restarts, and the client sends the same id again."""
    cluster, nodes = started(2, paused=True)

    def send_task():
        cluster._request(nodes[0], "once", lambda: nodes[0].machine.task("once"))
        cluster.reply_to("once", 30)

    send_task()
    assert step(nodes[0]) == STEPS_PER_TASK
    restart(cluster, nodes[0])
    cluster.run(0.5)
    send_task()
    assert step(nodes[0]) == STEPS_PER_TASK, "the task ran twice"


def test_an_eviction_is_not_starved_by_an_admission():
    """Rank 2 returns on an empty folder that it cannot write, so its admission never commits."""
    cluster, nodes = started(3, cover=True)
    cluster.wipe(nodes[2])
    nodes[2].store.full = True
    cluster.start(nodes[2])
    cluster.run(0.5)
    other = next(node for node in nodes if all(p.origin != node.rank for p in node.store.hard_state.promises))
    errors = [cluster.reply_to(cluster.submit(other, Op.ROSTER, evict=[2])).error for _ in range(5)]
    assert not all(errors), errors[-1]


def test_an_eviction_whose_origin_died_does_not_block_the_next():
    """Rank 0 dies while evicting rank 2, which returns with a commit that nobody heard."""
    cluster, nodes = started(3)
    commit_unheard(cluster, nodes[2])
    cluster.submit(nodes[0], Op.ROSTER, evict=[2])
    assert cluster.run(1, lambda: promised_eviction(nodes[1], 2))
    cluster.crash(nodes[0])
    nodes[0].evicted = nodes[2].evicted = True
    cluster.cuts.clear()
    cluster.run(TIMEOUT_S)
    errors = [cluster.reply_to(cluster.submit(nodes[1], Op.ROSTER, evict=[0, 2])).error for _ in range(5)]
    assert not all(errors), errors[-1]


def test_training_goes_on_when_a_disk_fills_between_promise_and_commit():
    """Rank 1 has stored its promise, and cannot store the commit."""
    cluster, nodes = started(2)
    cluster.submit(nodes[0], Op.SET_LR, rate=0.25)
    assert cluster.run(1, lambda: nodes[1].store.hard_state.promises)
    nodes[1].store.full, promised = True, nodes[1].machine.agreement.hold
    went_on = cluster.run(30 * TIMEOUT_S, lambda: all(step(node) > promised + 5 for node in nodes))
    assert went_on, [(node.machine.phase.value, step(node)) for node in nodes]


def test_the_audit_does_not_blame_a_peer_that_was_misled():
    """Rank 1's flipped state misleads rank 0, and rank 1 restarts before it has replayed."""
    cluster, nodes = started(2)
    flip(cluster, nodes[1])
    assert cluster.run(5, lambda: nodes[0].machine.auditor.suspect)
    restart(cluster, nodes[1])
    cluster.run(5 * TIMEOUT_S)
    assert all(map(cluster.state_is_right, nodes))
    assert not any("rank 0" in verdict for verdict in verdicts(cluster)), verdicts(cluster)


def test_a_rejoining_peer_does_not_advise_op_init():
    """OP_INIT would discard the run that this peer has not heard of yet."""
    cluster, nodes = started(2)
    cluster.wipe(nodes[1])
    cluster.start(nodes[1])
    error = cluster.reply_to(cluster.submit(nodes[1], Op.SET_LR, rate=0.25)).error
    assert "send OP_INIT" not in error, error


def finish(cluster, *nodes):
    """Run until the nodes have compared their last state."""

    def is_over(machine):
        return machine.phase is Phase.FINISHED and machine.auditor.base.step == machine.replica.step

    assert cluster.run(400, lambda: all(is_over(node.machine) for node in nodes))


def test_a_corrupt_peer_that_dies_under_cover_leaves_nothing_behind():
    cluster, nodes = started(3, end=80, cover=True, audit_s=SELDOM)
    reach(cluster, nodes[2], 15)
    flip(cluster, nodes[2])
    reach(cluster, nodes[0], 30)
    assert not cluster.state_is_right(nodes[0])
    cluster.crash(nodes[2])
    finish(cluster, *nodes[:2])
    assert all(cluster.state_is_right(node) and not node.machine.auditor.unaudited for node in nodes[:2])


def test_peers_that_were_misled_alike_do_not_confirm_each_other():
    cluster, nodes = started(3, end=40, audit_s=SELDOM)
    reach(cluster, nodes[2], 15)
    flip(cluster, nodes[2])
    cluster.tap = lambda sender, receiver, message: (
        2 not in (sender, receiver) or not isinstance(message, Heartbeat) or step(nodes[sender]) < 40
    )
    reach(cluster, nodes[0], 40)
    cluster.run(3 * TIMEOUT_S)
    wait = nodes[0].machine.status(cluster.now).training.wait
    assert nodes[0].machine.auditor.unaudited and 2 in wait.ranks and "rank 2 is away" in wait.cause
    cluster.tap = lambda *_: True
    finish(cluster, *nodes)
    assert all(map(cluster.state_is_right, nodes))


def test_an_audit_without_every_source_would_be_caught(monkeypatch):
    plant(monkeypatch, audit.Auditor, "compare", "self.sources <= digests.keys()", "True")
    with pytest.raises(AssertionError, match="wrong state for audited"):
        test_peers_that_were_misled_alike_do_not_confirm_each_other()


@pytest.mark.parametrize("donor_restarts", [False, True])
def test_a_long_lone_stretch_is_copied_and_stays_marked(donor_restarts):
    """A donor that restarts from its own checkpoint has forgotten that the copy is of its state."""
    cluster, (donor, other) = started(2, end=4000, cover=True, checkpoint_s=5)
    cluster.crash(other)
    reach(cluster, donor, 100)
    flip(cluster, donor)
    reach(cluster, donor, 3000)
    cluster.start(other)
    assert cluster.run(5, lambda: step(other) >= 3000)
    if donor_restarts:
        donor.store.saved = {key: s for key, s in donor.store.saved.items() if not s.unaudited}
        restart(cluster, donor)
    finish(cluster, donor, other)
    assert all(node.machine.auditor.unaudited.first <= 100 for node in (donor, other))


def test_a_base_that_is_damaged_in_the_donors_memory_is_done_without():
    cluster, (donor, other) = started(2, end=300, cover=True)
    reach(cluster, donor, 50)
    cluster.wipe(other)
    assert cluster.run(5, lambda: donor.machine.rounds.lost and not donor.machine.auditor.sources)
    donor.machine.auditor.base.data[20] ^= 1
    cluster.start(other)
    finish(cluster, donor, other)
    assert cluster.state_is_right(other) and any("fails its digest" in note for note in other.notes)


def test_a_peer_that_restarts_more_often_than_audits_come_does_not_undo_all_progress(monkeypatch):
    monkeypatch.setattr(audit, "_AUDITED_BYTES_PER_S", 100)
    cluster, nodes = started(3, cover=True)
    assert nodes[0].machine.auditor.interval_s > 10
    for _ in range(5):
        cluster.run(6)
        restart(cluster, nodes[2])
    assert nodes[0].machine.auditor.base.step > 200


@pytest.mark.parametrize("width", [1, SLICED])
@pytest.mark.parametrize("slow", ["computing", "taking", "drawing"])
def test_calls_of_a_minute_cause_no_timeout(slow, width):
    """At the default timeout, a minute is twelve of them. Only one peer is slow."""
    cluster = Cluster(0, 3, width, cover=True)
    cluster.nodes[1].durations = {slow: 12 * TIMEOUT_S}
    commit(cluster, cluster.nodes[0], Op.INIT, shards=3, end=4)
    commit(cluster, cluster.nodes[1], Op.SET_LR, rate=0.25)
    finish(cluster, *cluster.nodes)
    assert not any(node.machine.rounds.timer.timeouts or node.notes for node in cluster.nodes)


def test_among_slow_steps_a_killed_peer_is_noticed_within_the_timeout():
    cluster, nodes = started(2, cover=True)
    nodes[1].durations = {"computing": 12 * TIMEOUT_S}
    nodes[1].machine.activity.forget()
    cluster.run(5 * TIMEOUT_S)
    assert not nodes[0].machine.rounds.lost
    cluster.crash(nodes[1])
    assert cluster.run(TIMEOUT_S + 2 * TICK_S, lambda: nodes[0].machine.rounds.lost)


@pytest.mark.parametrize("step_s", [0, 3])
def test_a_stuck_peer_is_named_after_ten_of_its_steps(step_s):
    cluster = Cluster(0, 2, cover=True)
    watcher, stuck = cluster.nodes
    stuck.durations = {"computing": step_s}
    commit(cluster, watcher, Op.INIT, shards=2)
    reach(cluster, stuck, 3)
    stuck.durations = {"computing": 1e6}
    assert not cluster.run(7 * step_s, lambda: watcher.machine.rounds.lost)
    assert cluster.run(4 * step_s + 2 * TIMEOUT_S, lambda: watcher.machine.rounds.lost)
    assert "rank 1 is stuck computing 1 shard" in watcher.notes[0]


def test_a_rate_at_a_chosen_step_is_refused_where_an_older_one_would_override_it():
    cluster, nodes = started(2, checkpoint_s=SELDOM)
    reach(cluster, nodes[0], 50)
    older = commit(cluster, nodes[0], Op.SET_LR, rate=0.25)
    for node in nodes:
        restart(cluster, node)
    reply = cluster.reply_to(cluster.submit(nodes[0], Op.SET_LR, pinned=True, step=40, rate=0.5))
    assert f"the earliest is now {older}" in reply.error
