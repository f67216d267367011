"""Known faults of the protocol, on the simulator. Each test asserts the right behaviour, and fails today."""

import copy
from types import SimpleNamespace

import pytest

from mesh.messages import Phase
from mesh.ops import Op
from mesh.page import STEPS_PER_TASK
from mesh.peers.status import Reporter
from tests.cluster import TIMEOUT_S, Cluster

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
    assert cluster.run(30, lambda: step(node) >= goal), f"rank {node.rank} is stuck at step {step(node)}"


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
    return any(not promise.entry.roster[rank] for promise in node.store.vows.promises)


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


def test_01a_a_restart_does_not_spread_a_corrupt_state():
    """Rank 0 restarts before the next audit and copies rank 1's flipped state, so their digests agree.
    The run should end with the right bits, or halt."""
    cluster, nodes = started(2, end=60, audit_s=SELDOM)
    reach(cluster, nodes[1], 15)
    flip(cluster, nodes[1])
    reach(cluster, nodes[0], 30)
    restart(cluster, nodes[0])
    assert_right_bits_or_a_halt(cluster)


def test_01b_a_healed_partition_does_not_overwrite_the_correct_peer():
    """Rank 1 is flipped during a partition and gets ahead; afterwards the correct rank 0 copies it.
    The run should end with the right bits, or halt."""
    cluster, nodes = started(2, end=600, cover=True)
    isolate(cluster, nodes[1])
    reach(cluster, nodes[1], 50)
    flip(cluster, nodes[1])
    nodes[0].stalled_until = cluster.now + 1
    cluster.run(1)
    assert cluster.state_is_right(nodes[0]) and step(nodes[0]) + 1 < step(nodes[1])
    cluster.cuts.clear()
    assert_right_bits_or_a_halt(cluster)


def test_01c_a_copy_does_not_outvote_the_correct_peer():
    """Rank 0 copies rank 1's flipped state, which makes it "confirmed"; rank 2, cut off and correct, is
    then blamed and overwritten. It should be neither."""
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


def test_02_resuming_after_an_audit_halt_does_not_bless_the_disputed_state():
    """Halted peers checkpoint their disputed states as they exit, and `mesh run` resumes all from one of
    them. The run should go on from the last agreed state, or stay halted."""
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


def test_03_an_evicted_peers_commit_does_not_fork_the_log_through_a_newcomer():
    """Rank 1 has promised to evict rank 3, yet takes rank 3's unheard commit from a newcomer at rank 2,
    while rank 0 commits the eviction. Ranks 0 and 1 should keep one log."""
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


def test_04_a_hold_for_a_dead_origin_ends_or_names_it():
    """Under cover, an op's origin dies between promise and commit; the others hold for ever, and their
    status shows no cause. They should train on, or name it in `trouble` or `waiting_on`."""
    cluster, nodes = started(3, cover=True)
    cluster.tap = lambda _, receiver, message: receiver != 2 or not getattr(message, "promises", ())
    cluster.submit(nodes[2], Op.SET_LR, rate=0.25, pinned=True, step=(held := step(nodes[2]) + 3))
    assert cluster.run(1, lambda: all(node.machine.phase is Phase.HOLDING for node in nodes))
    cluster.crash(nodes[2])
    cluster.run(30 * TIMEOUT_S)
    reporter = Reporter(0, [], SimpleNamespace(trouble="", saved_step=None), SimpleNamespace(seats={}))
    status = reporter.status(nodes[0].machine, now_s=cluster.now)
    shown = {key: status[key] for key in ("state", "trouble", "waiting_on", "covering")}
    assert step(nodes[0]) > held or 2 in shown["waiting_on"] or "rank 2" in str(shown["trouble"]), shown


def test_05_the_newest_rate_holds_after_a_rollback():
    """All restart from an older checkpoint, so a new set-lr gets an earlier step than the previous one,
    which then overrides it. The rate that was set last should stay."""
    cluster, nodes = started(2, checkpoint_s=SELDOM)
    reach(cluster, nodes[0], 50)
    older = commit(cluster, nodes[0], Op.SET_LR, rate=0.25)
    for node in nodes:
        restart(cluster, node)
    newer = commit(cluster, nodes[0], Op.SET_LR, rate=0.125)
    reach(cluster, nodes[0], max(older, newer) + 5)
    assert nodes[0].machine.replica.page.lr == 0.125, f"older op at step {older}, newer at step {newer}"


def test_06_an_old_alarm_does_not_halt_a_later_run():
    """After an audit halt and a new OP_INIT, a peer that restarts hears the old run's alarm and halts.
    It should rejoin."""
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


def test_07a_a_folder_from_a_backup_is_not_trusted_with_its_promises():
    """Rank 1 promises a set-lr, is restored from an earlier backup, and under cover passes that step at
    the old rate. It should wait, as it does on an empty folder."""
    cluster, nodes = started(3, cover=True)
    backup = copy.deepcopy(nodes[1].store)
    promised = commit_unheard(cluster, nodes[0])
    cluster.run(0.3)
    cluster.crash(nodes[1])
    nodes[1].store, cluster.states_must_be_right = backup, False
    cluster.start(nodes[1])
    cluster.run(5 * TIMEOUT_S)
    assert cluster.state_is_right(nodes[1]), f"it promised step {promised}, and is at {step(nodes[1])}"


def test_07b_an_origin_from_a_backup_does_not_hold_the_others():
    """Rank 0 proposes, and is restored from a backup with a lower serial, so the others never see that
    proposal as withdrawn and hold for ever. They should train on."""
    cluster, nodes = started(3, cover=True)
    backup = copy.deepcopy(nodes[0].store)
    cluster.submit(nodes[0], Op.SET_LR, rate=0.25)
    assert cluster.run(1, lambda: all(node.store.vows.promises for node in nodes))
    held = nodes[1].machine.agreement.hold
    cluster.crash(nodes[0])
    nodes[0].store = backup
    cluster.start(nodes[0])
    went_on = cluster.run(10 * TIMEOUT_S, lambda: all(step(node) > held + 5 for node in nodes[1:]))
    assert went_on, [(node.machine.phase.value, step(node)) for node in nodes]


@pytest.mark.parametrize("cause", ["missed the pause", "full disk"])
def test_08_an_acknowledged_resume_is_not_lost(cause):
    """A resume is acknowledged by a peer that was down for the pause, or that cannot store it and then
    crashes; the group stays paused. It should run, or the resume be refused."""
    cluster, nodes = started(2)
    if cause == "missed the pause":
        cluster.crash(nodes[0])
        cluster.reply_to(cluster.pace(nodes[1], "pause"))
        cluster.start(nodes[0])
        reply = cluster.reply_to(cluster.pace(nodes[0], "resume"))
    else:
        cluster.reply_to(cluster.pace(nodes[1], "pause"))
        nodes[0].store.full = True
        isolate(cluster, nodes[0])
        reply = cluster.reply_to(cluster.pace(nodes[0], "resume"))
        cluster.crash(nodes[0])
        cluster.run(0.1)
        nodes[0].store.full = False
        cluster.cuts.clear()
        cluster.start(nodes[0])
    cluster.run(5 * TIMEOUT_S)
    phases = [node.machine.phase.value for node in nodes]
    assert reply.error or phases == ["running", "running"], phases


@pytest.mark.parametrize("op", [Op.SET_LR, Op.INIT], ids=lambda op: op.name)
def test_09_an_op_commits_among_slow_steps(op):
    """A peer is silent while it computes, so with steps of 1.5 timeouts a healthy member seems away,
    and ops are refused though training goes on. They should commit."""
    cluster, nodes = started(2)
    for node in nodes:
        node.durations = {"computing": 1.5 * TIMEOUT_S}
    reach(cluster, nodes[0], step(nodes[0]) + 3)
    reply = cluster.reply_to(cluster.submit(nodes[0], op, rate=0.25, shards=4), 30 * TIMEOUT_S)
    assert not reply.error, reply.error


def test_10_a_task_that_is_resent_across_a_restart_runs_once():
    """A task's reply is lost as its peer restarts; the client resends the same id, and 64 more steps
    run. A resent request should apply once."""
    cluster, nodes = started(2, paused=True)

    def send_task():
        cluster._request(nodes[0], "once", lambda: nodes[0].machine.pace.task("once", cluster.now))
        cluster.reply_to("once", 30)

    send_task()
    assert step(nodes[0]) == STEPS_PER_TASK
    restart(cluster, nodes[0])
    cluster.run(0.5)
    send_task()
    assert step(nodes[0]) == STEPS_PER_TASK, "the task ran twice"


def test_11a_an_eviction_is_not_starved_by_an_admission():
    """Rank 2 comes back on an empty folder that it cannot write. One member proposes to admit it for
    ever, which shuts out an eviction that is sent to the other. The eviction should commit."""
    cluster, nodes = started(3, cover=True)
    cluster.wipe(nodes[2])
    nodes[2].store.full = True
    cluster.start(nodes[2])
    cluster.run(0.5)
    other = next(node for node in nodes if all(p.origin != node.rank for p in node.store.vows.promises))
    errors = [cluster.reply_to(cluster.submit(other, Op.ROSTER, evict=[2])).error for _ in range(5)]
    assert not all(errors), errors[-1]


def test_11b_an_eviction_whose_origin_died_does_not_block_the_next():
    """Rank 0 dies while evicting rank 2, which returns with an unheard commit. Rank 1 will neither take
    that commit nor propose past it, so no eviction commits. Evicting both at rank 1 should."""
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


def test_12_training_goes_on_when_a_disk_fills_between_promise_and_commit():
    """Rank 1 promises a set-lr and then cannot store the commit, so the whole group stops at that step.
    On a full disk, training should go on."""
    cluster, nodes = started(2)
    cluster.submit(nodes[0], Op.SET_LR, rate=0.25)
    assert cluster.run(1, lambda: nodes[1].store.vows.promises)
    nodes[1].store.full, promised = True, nodes[1].machine.agreement.hold
    went_on = cluster.run(30 * TIMEOUT_S, lambda: all(step(node) > promised + 5 for node in nodes))
    assert went_on, [(node.machine.phase.value, step(node)) for node in nodes]


def test_13a_the_audit_does_not_blame_a_peer_that_was_misled():
    """Rank 1's flipped state misleads rank 0, and rank 1 restarts before it has replayed; the verdict
    names rank 0. It should name rank 1, or nobody."""
    cluster, nodes = started(2)
    flip(cluster, nodes[1])
    assert cluster.run(5, lambda: nodes[0].machine.auditor.suspect)
    restart(cluster, nodes[1])
    cluster.run(5 * TIMEOUT_S)
    assert all(map(cluster.state_is_right, nodes))
    assert not any("rank 0" in verdict for verdict in verdicts(cluster)), verdicts(cluster)


def test_13b_a_rejoining_peer_does_not_advise_op_init():
    """A peer on an empty folder that has not heard the group yet says "send OP_INIT", which would
    discard the group's run. It should wait, or say whom it has not heard."""
    cluster, nodes = started(2)
    cluster.wipe(nodes[1])
    cluster.start(nodes[1])
    error = cluster.reply_to(cluster.submit(nodes[1], Op.SET_LR, rate=0.25)).error
    assert "send OP_INIT" not in error, error
