"""Carry layers' gradients by NCCL, between real processes on one card."""

import os
import signal
import sys
import threading
import time

import pytest

from mesh.views.programs import load_program, open_carrier
from tests.support.cards import run_on_card, wait_until
from tests.support.jobs import MLP, write_job
from tests.support.wires import host_round, spans_at, state_of

pytestmark = pytest.mark.gpu
driver = pytest.importorskip("cuda.bindings.driver")

SHARDS = 7
LAYERS = [{"type": "dense", "units": 1001}, {"type": "relu"}, {"type": "dense", "units": 2003}, *MLP[1:]]


def opened(seat):
    program = load_program(write_job(seat.own_folder, LAYERS, shards=SHARDS), "cuda")
    program.page.lr = program.initial_rate
    return program, open_carrier(program, bucket_floats=300_000)


def assert_as_alone(program, steps):
    carried = state_of(program)
    program.reset(SHARDS, 0)
    assert all(program.run_alone(step, 1) for step in range(steps)) and state_of(program) == carried


def train_through_a_kill(seat):
    program, carrier = opened(seat)
    seat.connect(carrier)
    for step in range(6):
        assert seat.take_round(program, carrier, step, spans_at(step, SHARDS, 3))
    seat.meet("trained")
    if seat.place == 2:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    threading.Timer(1.5, carrier.abort).start()
    carrier.start(6, spans_at(0, SHARDS, 3))
    driver.cuCtxSynchronize()
    assert not any(carrier.is_done() for _ in range(100))
    wait_until(lambda: not (carrier.is_connected or carrier.failure))
    time.sleep(1.5)
    assert host_round(program, 6, SHARDS)
    seat.peers = 2
    seat.connect(carrier)
    for step in range(7, 11):
        assert seat.take_round(program, carrier, step, spans_at(step, SHARDS, 2))
    seat.meet("ended")
    assert_as_alone(program, 11)
    assert "torch" not in sys.modules


def test_three_peers_and_then_the_two_survivors_get_the_lone_peers_state(tmp_path):
    statuses, output = run_on_card(train_through_a_kill, 3, tmp_path)
    assert statuses == [0, 0, -signal.SIGKILL], output


def abort_at_every_stage(seat):
    program, carrier = opened(seat)
    for pause_s in (0, 0.3):
        carrier.connect(carrier.new_ticket(), seat.place, 2)
        time.sleep(pause_s)
        assert not carrier.is_connected
        carrier.abort()
    for step in range(0, 4, 2):
        seat.connect(carrier)
        seat.meet(f"connected{step}")
        # The partner lives, and never starts the round.
        if seat.place == step // 2:
            threading.Timer(0.3, carrier.abort).start()
            carrier.start(step, spans_at(0, SHARDS, 2))
            driver.cuCtxSynchronize()
            assert not any(carrier.is_done() for _ in range(100))
        assert host_round(program, step, SHARDS)
        seat.connect(carrier)
        assert seat.take_round(program, carrier, step + 1, spans_at(0, SHARDS, 2))
    seat.meet("ended")
    assert_as_alone(program, 4)
    # A process can end while its kernels wait.
    if seat.place:
        carrier.start(4, spans_at(0, SHARDS, 2))


def test_an_abort_frees_the_card_while_connecting_and_in_a_round(tmp_path):
    statuses, output = run_on_card(abort_at_every_stage, 2, tmp_path)
    assert statuses == [0, 0], output


def connect_as_one_host(seat):
    _, carrier = opened(seat)
    with pytest.raises(AssertionError):
        seat.connect(carrier)
    print(carrier.failure)
    seat.meet("failed")


def test_peers_that_were_given_one_host_id_are_told_what_to_set(tmp_path):
    statuses, output = run_on_card(connect_as_one_host, 2, tmp_path, NCCL_HOSTID="same")
    assert statuses == [0, 0] and output.count("own value of NCCL_HOSTID") == 2, output
