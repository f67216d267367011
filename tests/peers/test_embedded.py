"""Peers inside a caller's own loop. Each runs on a thread, where nothing process-wide would work."""

import ctypes
import gc
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from mesh.core import Settings
from mesh.peers import Client, MeshError, Refused
from mesh.peers.net.link import Link
from mesh.peers.node import embedded
from mesh.peers.node.peer import Peer, PeerOptions
from mesh.tree import children
from mesh.views.caller import CallerProgram, coroutine
from tests.support.daemons import PATIENCE_S, free_endpoint
from tests.support.jobs import noise

SHARDS, STEPS, TIMEOUT_S = 5, 60, 2.0
RATES = {20: 0.125}


class Line(CallerProgram):
    """Least squares."""

    job = serving = fused_loop = default_shards = default_steps = None

    def __init__(self, backend=None):
        super().__init__(5, 0.03125, None)
        self.backend, self.fingerprint, self.weights = backend, {"model": "a line"}, np.zeros(3, np.float32)

    def gradients(self, step, shard):
        """The loss follows the three."""
        x = noise(step * SHARDS + shard, 3)
        error = (x * self.weights).sum() - x.sum()
        return np.append(error * x, error * error)

    def _reset_state(self, shards, first_step):
        self.weights = np.zeros(3, np.float32)

    def _save_state(self):
        return [self.weights.tobytes()]

    def _load_state(self, state):
        self.weights = np.frombuffer(state, np.float32).copy()


class Sum:
    def __init__(self, line, width=4):
        self.line, self.width, self.total = line, width, np.empty(width, np.float32)

    def compute(self, node, out):
        if node[1] - node[0] == 1:
            out[:] = np.resize(self.line.gradients(self.line.step, node[0]), self.width)
            return
        (left, right), other = children(node), np.empty_like(out)
        self.compute(left, out), self.compute(right, other)
        out += other

    def finish(self, total):
        total(self.total) if total else self.compute((0, SHARDS), self.total)
        return np.isfinite(self.total).all() and not vars(self.line).pop("fails_once", False)


def plain_loop():
    line, losses = Line(), []
    rate = line.initial_rate
    for step in range(STEPS):
        a, b, c, d, e = (line.gradients(step, shard) for shard in range(SHARDS))
        rate, total = RATES.get(step, rate), ((a + b) + (c + d)) + e
        line.weights = line.weights - np.float32(rate) * total[:3]
        losses.append(float(total[3]))
    return line.weights.tobytes(), losses


@pytest.fixture
def train(tmp_path, cpu):
    """Runs a group's loops, and gives each one's weights, the steps that it was asked for, and its status."""

    def loop(rank, endpoints, body):
        line, seen, statuses = Line(cpu), [], []
        options = PeerOptions(
            Settings(rank, len(endpoints), TIMEOUT_S, audit_s=3600), endpoints, tmp_path / str(rank)
        )

        def drive():
            # The test's own timeout cannot end a thread.
            deadline_s = time.monotonic() + PATIENCE_S
            with Peer(options, lambda: line) as peer:
                assert embedded.train(peer, lambda: time.monotonic() < deadline_s)
            statuses.append(peer.status)

        with closing(embedded.steps(line, drive)) as steps:
            for number in steps:
                assert number < STEPS
                line.all_reduce(round_ := Sum(line))
                line.weights = line.weights - np.float32(line.page.lr) * round_.total[:3]
                seen.append((number, float(round_.total[3])))
                body(rank, number, line)
        return line.weights.tobytes(), seen, statuses[0]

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


def test_an_exception_reaches_the_caller_and_the_state_that_it_left_is_not_saved(train):
    def fail(_rank, step, line):
        if step == 30:
            line.weights = line.weights + 1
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
            line.fails_once = True

    assert [ours for ours, *_ in train(2, fail_next_update)] == [plain_loop()[0]] * 2


@pytest.mark.parametrize("width", [4, 1])
def test_peers_that_make_other_rounds_are_told_so(train, width):
    def stray(rank, step, line):
        if step == 10 + rank:
            line.all_reduce(Sum(line, width))

    for outcome in train(2, stray, outcome=lambda loop: loop.exception()):
        assert "do not make the same calls" in str(outcome)


def test_a_peer_that_is_slow_to_read_is_told_so_too(train, monkeypatch):
    """ZeroMQ drops the frames that it has yet to hand over when their sender hangs up."""
    slow, spin = [], Link.spin

    def late_spin(*given):
        if threading.current_thread() in slow:
            time.sleep(0.5)
        return spin(*given)

    def stray(rank, step, line):
        if (rank, step) == (0, 10):
            slow.append(threading.current_thread())
            line.all_reduce(Sum(line))

    monkeypatch.setattr(Link, "spin", late_spin)
    for outcome in train(2, stray, outcome=lambda loop: loop.exception()):
        assert "do not make the same calls" in str(outcome)


@pytest.mark.parametrize("peers", [2, 3])
def test_a_round_after_the_others_last_is_named_on_every_peer(train, peers):
    def stray(rank, step, line):
        if (rank, step) == (1, STEPS - 1):
            line.all_reduce(Sum(line))

    for outcome in train(peers, stray, outcome=lambda loop: loop.exception()):
        assert f"in step {STEPS - 1}, the peers do not make the same calls" in str(outcome)


def test_a_step_that_is_not_finite_ends_the_loop_by_name(train):
    def poison(_rank, step, line):
        line.weights = line.weights * np.float32(np.nan if step == 3 else 1)

    with pytest.raises(MeshError, match="diverged at step 4"):
        train(1, poison)


def test_a_native_backtrace_stays_among_a_coroutines_own_frames():
    """NumPy takes one before it reuses a large temporary, and PyTorch does for each of its errors."""
    frames, libc = (ctypes.c_void_p * 72)(), ctypes.CDLL(None)
    libc.backtrace_symbols.restype = ctypes.POINTER(ctypes.c_char_p)
    assert coroutine(lambda: libc.backtrace(frames, len(frames))).switch() == len(frames)
    assert not [name for name in libc.backtrace_symbols(frames, 72)[:72] if b"greenlet" in name]
