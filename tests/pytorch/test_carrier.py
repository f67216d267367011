"""Carry PyTorch models' gradients between places in one process, and compare them with the host's."""

from functools import partial

import pytest
import torch

from mesh.errors import OutOfStep
from tests.pytorch.carried import KINDS, SHARDS, job_program, script, started, take_step
from tests.support.wires import Places, host_round, host_total, spans_at, state_of

PAIR = [(0, 1), (1, 2)]


def assert_trains_as_alone(program, peers, seed, steps=4):
    places = Places(program, peers, seed)
    for step in range(steps):
        take_round = partial(places.take_round, step, spans_at(step, SHARDS, peers))
        take_step(program, step, places.carriers[0], take_round)
    carried = state_of(program)
    started(program, SHARDS)
    assert carried != state_of(program) and all(program.run_alone(step, 1) for step in range(steps))
    assert carried == state_of(program)


@pytest.mark.parametrize("kind", KINDS)
def test_a_loop_gets_the_hosts_bytes_and_the_lone_peers_state(kind):
    with script(kind) as (program, _):
        assert_trains_as_alone(program, 2, seed=0)


@pytest.mark.parametrize(("peers", "seed"), [(3, 1), (5, 2)])
def test_so_do_more_places(peers, seed):
    with script("buffers") as (program, _):
        assert_trains_as_alone(program, peers, seed, steps=6)


@pytest.mark.parametrize(
    ("optimizer", "peers"),
    [({"type": "adam"}, 2), ({"type": "adam", "no_decay": ["vectors"]}, 3), ({"torch": "model.py:adam"}, 5)],
)
def test_so_does_a_job_file(tmp_path, optimizer, peers):
    assert_trains_as_alone(job_program(tmp_path, optimizer), peers, seed=0, steps=6)


def exchanges_during_backward(program, first_parameter, spans):
    """In each of three steps, how many the first place had queued when that parameter last got a gradient."""
    places, counts, result = Places(program, 2), [], []
    stream = places.wires.streams[0]
    first_parameter.register_hook(lambda _: counts.append(stream.exchanges))

    def take_round(step):
        stream.exchanges = 0
        places.carriers[0].start(step, spans)
        result.append(counts[-1])
        places.carriers[1].start(step, spans)
        return all(places.done()) and places.carriers[0].apply(step)

    for step in range(3):
        take_step(program, step, places.carriers[0], partial(take_round, step), spans[-1][1])
    return result


def test_after_a_first_pass_buckets_leave_during_the_backward_pass(tmp_path):
    with script("plain") as (program, model):
        first, _, third = exchanges_during_backward(program, model.table.weight, [(0, 4), (4, 7)])
        assert first == 0 and third > 5
    program = job_program(tmp_path, {"type": "adam"})
    first, _, third = exchanges_during_backward(program, program.source._tensors.trained[0], [(0, 4), (4, 7)])
    assert first == 0 and third > 5


def test_a_gradient_that_changes_after_it_left_voids_the_round_once():
    with script("plain", shards=2) as (program, model):
        places = Places(program, 2)
        take_step(program, 0, places.carriers[0], partial(places.take_round, 0, PAIR), 2)
        model.is_odd = True
        program.begin(1)
        places.start(1, PAIR)
        assert not any(places.done()) and "changed after it had left" in places.carriers[0].failure
        places.connect()
        assert places.take_round(1, PAIR)


def test_an_abort_during_the_backward_pass_leaves_the_round_as_it_was():
    with script("buffers", shards=2) as (program, model):
        places = Places(program, 2)
        take_step(program, 0, places.carriers[0], partial(places.take_round, 0, PAIR), 2)
        program.begin(1)
        wanted = host_total(program, 1, PAIR).tobytes()
        with model.layers[1].weight.register_hook(lambda _: places.carriers[0].abort()):
            places.carriers[0].start(1, PAIR)
        places.carriers[1].start(1, PAIR)
        assert not any(places.done()) and host_total(program, 1, PAIR).tobytes() == wanted


def test_a_round_that_is_not_finite_keeps_its_total_and_stays_open():
    with script("plain", shards=2) as (program, model):
        places = Places(program, 2)
        program.begin(0)
        with model.head.bias.register_hook(lambda gradient: torch.full_like(gradient, torch.inf)):
            assert not places.take_round(0, PAIR)
            wanted = host_total(program, 0, PAIR).tobytes()
        assert {carrier.total().tobytes() for carrier in places.carriers} == {wanted}
        assert places.take_round(0, PAIR)


def test_only_backward_is_carried_and_a_total_serves_only_its_own_round():
    with script("twice", shards=2) as (program, _):
        places = Places(program, 2)
        carrier = places.carriers[0]
        assert not carrier.carries_round
        take_step(program, 0, carrier, partial(places.take_round, 0, PAIR), 2)
        program.begin(1)
        places.start(1, PAIR)
        assert all(places.done()) and carrier.carries_round
        program.serial += 1
        with pytest.raises(OutOfStep):
            carrier.apply(1)
        assert host_round(program, 1, 2) and program.is_in_step and not carrier.carries_round
