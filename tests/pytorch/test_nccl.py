"""Carry PyTorch models' gradients by NCCL, between real processes on one card."""

import threading
from functools import partial

import pytest
import torch

from mesh.views.programs import open_carrier
from tests.pytorch.carried import KINDS, SHARDS, job_program, script, started, take_step
from tests.support.cards import run_on_card
from tests.support.wires import host_round, spans_at, state_of

pytestmark = pytest.mark.gpu

STEPS = 5


def assert_trains_as_alone(seat, program):
    seat.connect(carrier := open_carrier(program, bucket_floats=160))
    for step in range(STEPS):
        spans = spans_at(step, SHARDS, seat.peers)
        take_step(program, step, carrier, partial(seat.take_round, program, carrier, step, spans))
    carried = state_of(program)
    started(program, SHARDS)
    assert all(program.run_alone(step, 1) for step in range(STEPS)) and carried == state_of(program)
    return carrier


def loops(seat, kinds):
    for kind in kinds:
        print(kind, flush=True)
        with script(kind, "cuda") as (program, _):
            carrier = assert_trains_as_alone(seat, program)
        seat.meet(kind)
        carrier.abort()


def some_loops(seat):
    loops(seat, KINDS[::2])


def other_loops(seat):
    loops(seat, KINDS[1::2])


def job_files(seat):
    for optimizer in ({"torch": "model.py:adam"}, {"type": "adam", "no_decay": ["vectors"]}):
        assert_trains_as_alone(seat, job_program(seat.own_folder, optimizer, "cuda"))
    seat.meet("ended")


def abort_inside_the_backward_pass(seat):
    """The first place waits for its card while buckets wait for the second, which never starts the round."""
    spans = [(0, 1), (1, 2)]
    with script("buffers", "cuda", 2) as (program, model):
        seat.connect(carrier := open_carrier(program, bucket_floats=160))
        for step in range(4):
            if step != 2:
                take_step(program, step, carrier, partial(seat.take_round, program, carrier, step, spans), 2)
                continue
            program.begin(step)
            if not seat.place:
                assert_is_freed_by_an_abort(carrier, model.table.weight, partial(carrier.start, step, spans))
            while program.is_in_step:
                assert host_round(program, step, 2)
            seat.connect(carrier)
        carried = state_of(program)
        started(program, 2)
        assert all(program.run_alone(step, 1) for step in range(4)) and carried == state_of(program)
    seat.meet("ended")


def assert_is_freed_by_an_abort(carrier, first_parameter, start):
    was_connected = []

    def wait_for_card(_gradient):
        threading.Timer(0.5, carrier.abort).start()
        torch.cuda.synchronize()
        was_connected.append(carrier.is_connected)

    with first_parameter.register_hook(wait_for_card):
        start()
    assert was_connected == [False] and not any(carrier.is_done() for _ in range(100))


@pytest.mark.parametrize(
    ("function", "peers"),
    [(some_loops, 2), (other_loops, 2), (job_files, 3), (abort_inside_the_backward_pass, 2)],
)
def test_peers_get_the_hosts_bytes_and_the_lone_peers_state(tmp_path, function, peers):
    statuses, output = run_on_card(function, peers, tmp_path)
    assert statuses == [0] * peers, output
