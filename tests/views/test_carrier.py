"""Carry layers' gradients between places in one process, and compare them with the host's."""

import os
import subprocess
import sys

import numpy as np
import pytest

from mesh.errors import BadValue, MeshError
from mesh.kernels import DeviceError
from mesh.kernels.cuda import nccl
from mesh.views.carrier.buckets import Buckets, slices
from mesh.views.programs import load_program, open_carrier
from tests.support.daemons import environment
from tests.support.jobs import MLP, noise, write_job
from tests.support.wires import Places, host_round, host_total, spans_at, state_of

DEEP = [{"type": "dense", "units": 21}, {"type": "batch_norm"}, {"type": "relu"}, *MLP]
PAIR = [(0, 2), (2, 5)]


def started(job, shards=5):
    program = load_program(job, "cpu")
    program.reset(shards, 0)
    program.page.lr = program.initial_rate
    return program


@pytest.mark.parametrize("seed", range(50))
def test_buckets_and_their_slices_tile_the_vector(seed):
    width, least, peers = np.random.default_rng(seed).integers(1, (9000, 700, 9)).tolist()
    buckets, covered = Buckets(width, width * (seed % 5) // 4, least), np.zeros(width, int)
    for bucket in (*buckets.early, *buckets.late):
        assert 0 < bucket[1] - bucket[0] <= buckets.floats
        for start, end in slices(bucket, peers):
            covered[start:end] += 1
    assert (covered == 1).all() and all(end <= buckets.split for _, end in buckets.early)


@pytest.mark.parametrize(
    ("peers", "shards", "in_one_pass"), [(2, 5, True), (3, 7, False), (5, 11, True), (5, 2, False)]
)
def test_every_place_gets_the_hosts_bytes_and_the_lone_peers_state(tmp_path, peers, shards, in_one_pass):
    job = write_job(tmp_path, DEEP, optimizer={"type": "adam", "no_decay": ["vectors"] * in_one_pass})
    program, lone = started(job, shards), started(job, shards)
    if not in_one_pass:
        program.backend.pass_bytes = 0
        program.source._fits.cache_clear()
    places = Places(program, peers, seed=peers + shards)
    for step in range(7):
        assert places.take_round(step, spans_at(step, shards, peers)) and lone.run_alone(step, 1)
    assert state_of(program) == state_of(lone)
    assert program.page.losses.tobytes() == lone.page.losses.tobytes()


def test_buckets_leave_before_the_pass_ends_and_a_pair_sends_the_vector_once(tmp_path, monkeypatch):
    program = started(write_job(tmp_path, DEEP), 2)
    places, counts, bind = Places(program, 2), [], program.backend.bind
    stream = places.wires.streams[0]

    def noting(launches):
        run = bind(launches)
        return lambda: (counts.append(stream.exchanges), run())

    monkeypatch.setattr(program.backend, "bind", noting)
    places.carriers[0].start(0, spans := [(0, 1), (1, 2)])
    assert counts[0] == 0 and counts[-1] > stream.exchanges / 2
    places.carriers[1].start(0, spans)
    assert all(places.done()) and places.wires.floats_sent == 2 * (program.width + 4)


@pytest.mark.parametrize("seed", range(12))
def test_no_place_is_done_with_what_an_aborted_one_sent(job, seed):
    program, lone = started(job), started(job)
    places, spans = Places(program, 3, seed), [(0, 1), (1, 4), (4, 5)]
    wanted, victim = host_total(program, 0, PAIR).tobytes(), places.carriers[seed % 3]
    places.start(0, spans)
    for carrier in places.carriers * (seed // 3):
        carrier.is_done()
    victim.abort()
    for carrier, is_done in zip(places.carriers, places.done(), strict=True):
        assert not is_done or (carrier is not victim and carrier.total().tobytes() == wanted)
        carrier.abort()
    assert not any(places.done()) and not victim.is_connected and not victim.failure
    assert host_round(program, 0, 5)
    places.connect()
    assert places.take_round(1, spans) and lone.run_alone(0, 1) and lone.run_alone(1, 1)
    assert state_of(program) == state_of(lone)


def test_places_that_start_different_steps_are_never_done(job):
    places = Places(started(job), 2)
    for step, carrier in enumerate(places.carriers):
        carrier.start(step, PAIR)
    assert not any(places.done()) and "same round" in places.carriers[0].failure
    with pytest.raises(MeshError, match="no round's total"):
        places.carriers[0].apply(0)


def test_a_round_that_starts_after_an_abort_is_never_done(job):
    places = Places(started(job), 2)
    assert places.take_round(0, PAIR)
    places.carriers[1].abort()
    places.start(1, PAIR)
    assert not any(places.done())


def test_a_round_that_is_not_finite_changes_nothing_and_keeps_its_total(tmp_path):
    program = started(write_job(tmp_path, x=noise(1, 130, 7, bound=1e4)))
    places, before, program.page.lr = Places(program, 2), state_of(program), np.inf
    assert not places.take_round(0, PAIR) and state_of(program) == before
    assert {carrier.total().tobytes() for carrier in places.carriers} == {
        host_total(program, 0, PAIR).tobytes()
    }


def test_the_cubic_and_the_cpu_are_refused(job):
    with pytest.raises(BadValue, match="the cubic"):
        open_carrier(load_program(None, "cpu"))
    with pytest.raises(BadValue, match="on the CPU"):
        open_carrier(load_program(job, "cpu"))


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setattr(nccl, "_NAME", "libabsent.so.2")
    with pytest.raises(DeviceError, match=r"\[nccl\] extra"):
        nccl.library.__wrapped__()


def test_only_a_later_process_on_a_card_gets_a_host_id(tmp_path):
    code = f"""
import os, subprocess, sys
from mesh.kernels.cuda.sharing import claim_card
print(claim_card(sys.argv[1]), "NCCL_HOSTID" in os.environ, flush=True)
for card in sys.argv[2:]:
    subprocess.run([*sys.orig_argv[:3], card], cwd={str(tmp_path)!r})
"""
    cards = [f"test-{os.getpid()}-{name}" for name in "aab"]
    env = {name: value for name, value in environment().items() if name != "NCCL_HOSTID"}
    done = subprocess.run([sys.executable, "-c", code, *cards], env=env, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["0 False", "1 True", "0 False"], done.stderr
