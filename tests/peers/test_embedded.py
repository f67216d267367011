"""Peers inside a caller's own loop. Each runs on a thread, where nothing process-wide would work."""

import gc
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mesh.core import Settings
from mesh.peers import Client, MeshError, Refused
from mesh.peers.node.embedded import steps
from mesh.peers.node.peer import Peer, PeerOptions
from mesh.views.caller import CallerProgram
from mesh.views.programs import load_program
from tests.support.daemons import free_endpoint
from tests.support.jobs import noise, undisturbed

SHARDS, STEPS, TIMEOUT_S = 5, 60, 2.0
RATES = {20: 0.125}


class Line:
    """Least squares. The loss follows the three gradients."""

    width, initial_rate = 4, 0.03125

    def __init__(self):
        self.fingerprint = {"model": "a line"}

    def reset(self, _shards):
        self.weights = np.zeros(3, np.float32)

    def gradients(self, step, shard):
        x = noise(step * SHARDS + shard, 3)
        error = (x * self.weights).sum() - x.sum()
        return np.append(error * x, error * error)

    def update(self, _step, rate, total):
        if not np.isfinite(total).all():
            return None
        self.weights = self.weights - rate * total[:3]
        return total[3]

    def save(self):
        return self.weights.tobytes()

    def load(self, state):
        self.weights = np.frombuffer(state, np.float32).copy()


def plain_loop():
    line, rate, losses = Line(), Line.initial_rate, []
    line.reset(SHARDS)
    for step in range(STEPS):
        a, b, c, d, e = (line.gradients(step, shard) for shard in range(SHARDS))
        rate = RATES.get(step, rate)
        losses.append(float(line.update(step, np.float32(rate), ((a + b) + (c + d)) + e)))
    return line.save(), losses


@pytest.fixture
def train(tmp_path, cpu):
    """Runs a group's loops, and gives each one's weights, the steps that it was asked for, and its status."""

    def loop(rank, endpoints, body):
        line, seen = Line(), []
        program = CallerProgram(line, cpu)
        settings = Settings(rank, len(endpoints), TIMEOUT_S, audit_s=3600)
        with Peer(PeerOptions(settings, endpoints, tmp_path / str(rank)), lambda: program) as peer:
            for step in steps(peer, program):
                assert step.number < STEPS

                def gradients(shard, out, number=step.number):
                    out[:] = line.gradients(number, shard)

                if (loss := step.backward(gradients)) is not None:
                    seen.append((step.number, loss))
                    body(rank, step.number, line)
        return line.save(), seen, peer.status

    def run(peers, body=lambda *_: None, is_new=True, outcome=lambda loop: loop.result()):
        endpoints = [free_endpoint() for _ in range(peers)]
        with ThreadPoolExecutor(peers) as pool:
            loops = [pool.submit(loop, rank, endpoints, body) for rank in range(peers)]
            if is_new:
                client = Client(endpoints[0], timeout=60)
                client.init(steps=STEPS, shards=SHARDS, paused=True)
                for step, rate in RATES.items():
                    client.set_lr(rate, at_step=step)
                with pytest.raises(Refused, match="cannot describe"):
                    client.describe()
                client.resume()
            return [outcome(each) for each in loops]

    return run


@pytest.mark.parametrize("peers", [1, 3])
def test_a_loop_gives_the_plain_loops_bits_and_leaves_the_process_alone(train, peers):
    def process():
        return signal.getsignal(signal.SIGTERM), gc.get_freeze_count(), set(threading.enumerate())

    before, (weights, losses) = process(), plain_loop()
    for ours, seen, _ in train(peers):
        assert (ours, seen) == (weights, list(enumerate(losses)))
    after = process()
    assert after[:2] == before[:2] and after[2] <= before[2]


def test_a_peer_is_heard_while_its_caller_is_busy(train):
    results = train(2, lambda rank, step, _: time.sleep(2 * TIMEOUT_S * ((rank, step) == (1, 5))))
    assert [(ours, status.timeouts) for ours, _, status in results] == [(plain_loop()[0], 0)] * 2


def test_a_loop_is_taken_back_to_replay_a_corrupt_stretch(train):
    armed = [True]

    def corrupt(rank, step, line):
        if (rank, step) == (1, 30) and armed and armed.pop():
            line.weights = line.weights + 1

    for ours, seen, status in train(2, corrupt):
        assert ours == plain_loop()[0] and [step for step, _ in seen].count(31) == 2
        assert status.training.unaudited is None


def test_an_exception_reaches_the_caller_and_the_run_resumes(train):
    def fail(_rank, step, _line):
        if step == 30:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(1, fail)
    assert train(1, is_new=False)[0][0] == plain_loop()[0]


def test_a_partner_waits_for_a_peer_that_lingers_after_its_last_step(train):
    results = train(2, lambda rank, step, _: time.sleep(TIMEOUT_S * ((rank, step) == (1, STEPS - 1))))
    assert [(ours, status.training.unaudited) for ours, _, status in results] == [(plain_loop()[0], None)] * 2


def test_a_peer_that_is_wrong_every_time_ends_no_loop_quietly(train):
    def bias(rank, step, line):
        line.weights = line.weights + rank * (step == 40)
        time.sleep(0.002 * rank)

    for outcome in train(2, bias, outcome=lambda loop: loop.exception()):
        assert isinstance(outcome, MeshError) and "peers still differ" in str(outcome)


def test_a_peer_whose_own_update_fails_once_is_repaired(train):
    armed = [True]

    def fail_next_update(rank, step, line):
        if (rank, step) == (1, 30) and armed and armed.pop():
            line.update = lambda *_: vars(line).pop("update") and None

    assert [ours for ours, *_ in train(2, fail_next_update)] == [plain_loop()[0]] * 2


@pytest.fixture
def lone(tmp_path, cpu):
    line, options = Line(), PeerOptions(Settings(0, 1), [free_endpoint()], tmp_path)
    program = CallerProgram(line, cpu)
    with Peer(options, lambda: program) as peer:
        Client(options.endpoints[0]).init(steps=STEPS, shards=SHARDS)
        yield peer, steps(peer, program), line
    assert not list(tmp_path.glob("*step[1-9]*.ckpt"))


def test_a_state_that_an_exception_left_half_changed_is_neither_used_nor_saved(lone):
    peer, due, line = lone
    next(due).backward(lambda _, out: out.fill(1))
    line.update = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        next(due).backward(lambda _, out: out.fill(1))
    with pytest.raises(MeshError, match="an exception has interrupted"):
        peer.poll(0)


def test_a_loop_that_skips_a_step_is_told_so(lone):
    with pytest.raises(MeshError, match="without calling backward for step 0"):
        list(lone[1])


def test_a_step_that_is_not_finite_ends_the_loop_by_name(train):
    def poison(_rank, step, line):
        line.weights = line.weights * np.float32(np.nan if step == 3 else 1)

    with pytest.raises(MeshError, match="diverged at step 4"):
        train(1, poison)


def test_a_poll_computes_only_the_steps_that_it_is_given(tmp_path):
    options = PeerOptions(Settings(0, 1), [free_endpoint()], tmp_path)
    with Peer(options, lambda: load_program(None, "cpu")) as peer:
        client = Client(options.endpoints[0])
        client.init(shards=2)
        assert peer.poll(60, range(0)).due_step == 0
        assert peer.poll(60, range(1000)).training.step == peer.poll(60, range(5)).training.step == 1000
    with Peer(options, lambda: load_program(None, "cpu")) as peer:
        assert peer.status.training.digest.hex() == undisturbed(None, 1000, 2)
