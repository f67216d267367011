"""A state of over 64 MiB is audited by its checksum and lies in a file, and its digest stays what it was."""

import errno
import hashlib
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mesh.core import Replica, Settings
from mesh.errors import StorageError
from mesh.peers import Client
from mesh.peers.node.peer import Peer, PeerOptions
from mesh.peers.store.spill import Spilled
from mesh.snapshot import LARGE_STATE_BYTES, Snapshot
from mesh.views.programs import load_program
from mesh.views.training.trainer import Trainer
from tests.support.daemons import eventually, free_endpoint, mesh
from tests.support.jobs import undisturbed, write_job

LAYERS = [{"type": "dense", "units": 2400}, {"type": "dense", "units": 2400}, {"type": "dense", "units": 3}]


def test_a_pair_audits_copies_resumes_and_verifies_a_large_state(make_group, tmp_path, device):
    job = write_job(tmp_path / "job", LAYERS, shards=2, optimizer={"lr": 1e-5})
    group = make_group(2, job, start=False, on_loss="cover")
    group.start(0, device=device), group.start(1), group.ready()
    group[0].init(paused=True)
    group[0].resume(until=3)
    group.until(0, lambda status: status["checkpoint_step"] == 3 and status["agreed_step"] == 3)
    assert next(group.state(0).glob("*-step3.ckpt")).stat().st_size > LARGE_STATE_BYTES
    group.kill(0, 1)
    shutil.rmtree(group.state(1))
    group.start(0, device=device), group.start(1), group.ready()
    group.until(1, lambda status: status["step"] == 3)
    group[0].resume(until=6)
    for rank in group.ranks:
        status = group.until(
            rank, lambda s: s["checkpoint_step"] == 6 and s["agreed_step"] == s["audits"][-1][0] == 6
        )
    assert status["digest"] == status["audits"][-1][1] == undisturbed(job, 6) and status["unaudited"] is None
    assert "copied the state of step 3" in group.log(1) and "audit at step" not in group.log(0) + group.log(1)
    replay = json.loads(mesh("verify", group.state(0), "--from", 3, "--json"))
    assert (replay["from"], replay["step"], replay["digest"]) == (3, 6, status["digest"])


def test_a_held_state_takes_none_of_the_processs_memory(tmp_path):
    piece, before = os.urandom(1 << 20), psutil.Process().memory_info().rss
    content = Spilled(tmp_path, 200 << 20, [piece] * 200, False)
    digest = hashlib.sha256()
    for _ in range(200):
        digest.update(piece)
    assert content.digest == digest.digest() and content.data[-(1 << 20) :] == piece
    assert psutil.Process().memory_info().rss - before < 50 << 20 and not any(tmp_path.iterdir())


def test_pieces_that_may_wait_hold_up_nobody_and_a_failure_spoils_only_that_state(tmp_path):
    def pieces(fails):
        yield bytes(8)
        assert may_go_on.wait(60)
        if fails:
            raise RuntimeError("the device is gone")
        yield b"rest"

    may_go_on = threading.Event()
    good, bad = (Snapshot(0, 0, Spilled(tmp_path, 12, pieces(fails), True)) for fails in (False, True))
    assert good.known_digest == b""
    may_go_on.set()
    assert good.intact and good.known_digest == hashlib.sha256(bytes(8) + b"rest").digest()
    assert not bad.intact and bad.known_digest == b""
    with pytest.raises(StorageError, match="the device is gone"):
        bad.digest.hex()


def test_after_a_copy_that_failed_the_state_is_taken_again_and_saved(tmp_path, job, monkeypatch, caplog):
    def failing(_program):
        raise RuntimeError("its copy is wrong")
        yield

    monkeypatch.setattr(Replica, "large_bytes", 1)
    monkeypatch.setattr(Trainer, "freeze", failing)
    options = PeerOptions(Settings(0, 1, 5.0), [endpoint := free_endpoint()], tmp_path / "state")
    with Peer(options, lambda: load_program(job, "cpu")) as peer, ThreadPoolExecutor() as pool:

        def watch():
            (client := Client(endpoint, timeout=60)).init(steps=20)
            return eventually(lambda: (status := client.status())["checkpoint_step"] == 20 and status)

        seen = pool.submit(watch)
        while not seen.done():
            peer.poll(0.05)
    assert seen.result()["digest"] == undisturbed(job, 20) and "its copy is wrong" in caplog.text


def test_on_a_full_disk_a_state_is_held_in_memory(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    assert Spilled(tmp_path, 4, [b"ab", b"cd"], False).data == b"abcd"
