"""The wire and the stored formats: round trips, hostile bytes, and versions."""

import contextlib
import csv
import json
import shutil
import sqlite3
import subprocess
import sys
import tracemalloc

import msgpack
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from mesh import wire
from mesh.errors import BadMessage, MeshError, StorageError
from mesh.peers.store import checkpoints
from mesh.peers.store.folder import StateFolder
from mesh.peers.store.ledger import Ledger
from mesh.peers.store.loss_log import LossLog
from mesh.schema import parse, plain
from mesh.views.spec.card import Card
from mesh.views.spec.saved import read_card
from tests.support.daemons import mesh, run
from tests.support.jobs import EXAMPLES, ROOT, undisturbed
from tests.support.samples import CHECKPOINT, MESSAGES, SNAPSHOT, TARGETS, check_frame

STORED = ROOT / "tests/stored"
RENAMED = {"Sums": "Gradients", "WantSums": "WantGradients", "Beacon": "Heartbeat", "Rebuff": "Rejection"}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_messages_round_trip(message):
    assert wire.decode(wire.encode(message)) == message


@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=500)
@given(data=st.data())
def test_spliced_bytes_are_read_or_cleanly_refused(target, data):
    check, samples = TARGETS[target]
    sample = data.draw(st.sampled_from(samples))
    start, length = data.draw(st.integers(0, len(sample))), data.draw(st.integers(0, 8))
    check(sample[:start] + data.draw(st.binary(max_size=8)) + sample[start + length :])


@settings(max_examples=300)
@given(st.sampled_from(MESSAGES[2:]), st.data(), VALUES)
def test_any_value_in_any_field_is_read_or_cleanly_refused(message, data, value):
    fields = plain(message)
    fields[data.draw(st.sampled_from(sorted(fields)))] = value
    check_frame(wire.encode(message)[:4] + msgpack.packb(fields))


@pytest.mark.parametrize(
    "body",
    [b"\xdd\x7f\xff\xff\xff", b"\xc6\x7f\xff\xff\xff", b"\xdc\xff\xff" * 1000, b"\x91" * 100_000],
    ids=["long list", "long bytes", "nested long lists", "deep lists"],
)
def test_lengths_that_lie_allocate_nothing(body):
    tracemalloc.start()
    try:
        with pytest.raises(BadMessage):
            wire.decode(b"LM\x01\x07" + body)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.needs("atheris")
@pytest.mark.parametrize("target", TARGETS)
def test_coverage_guided_fuzzing(target, tmp_path):
    command = [sys.executable, "-m", "tests.support.fuzz", target, tmp_path, "-runs=40000", "-seed=1"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0 and "Done 40000 runs" in done.stderr, done.stderr[-3000:]


def test_every_flipped_bit_and_every_cut_of_a_checkpoint_is_noticed():
    assert checkpoints.decode(CHECKPOINT) == SNAPSHOT
    number, size = int.from_bytes(CHECKPOINT), len(CHECKPOINT)
    flipped = [(number ^ 1 << bit).to_bytes(size) for bit in range(8 * size)]
    for raw in [*flipped, *(CHECKPOINT[:end] for end in range(size)), CHECKPOINT + b"\0"]:
        with pytest.raises(StorageError):
            checkpoints.decode(raw)


def test_formats_of_a_later_release_are_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(checkpoints, "CHECKPOINT_VERSION", 99)
        raw = checkpoints.encode_head(SNAPSHOT) + SNAPSHOT.data
    with contextlib.closing(sqlite3.connect(tmp_path / "ledger.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    (tmp_path / "model.json").write_text('{"version": 99}')
    for read in (lambda: checkpoints.decode(raw), lambda: Ledger(tmp_path), lambda: read_card(tmp_path)):
        with pytest.raises(MeshError, match="99, from a newer lockstep-mesh"):
            read()
    (tmp_path / "model.json").write_text('{"version": 1, "numerics": 99}')
    (tmp_path / "run1-losses.csv").write_text("step,loss,lr,norm\n0,1,2,3\n")
    for read in (lambda: read_card(tmp_path), lambda: LossLog.read([tmp_path], 1)):
        with pytest.raises(MeshError, match="from a newer lockstep-mesh"):
            read()


def test_a_checkpoint_that_cannot_be_read_is_not_taken_for_damaged(tmp_path):
    (unreadable := tmp_path / "run1-step9.ckpt").mkdir()
    with (
        contextlib.closing(StateFolder(tmp_path)) as folder,
        pytest.raises(MeshError, match="cannot be read"),
    ):
        next(folder.checkpoints(1))
    assert unreadable.exists()


def stored_frames(version):
    """tests/stored is never regenerated: it stands for what users have on their disks."""
    return {RENAMED.get(p.stem, p.stem): p.read_bytes() for p in (STORED / f"{version}/frames").iterdir()}


def test_frames_are_written_as_format_3_has_them():
    assert {type(message).__name__: bytes(wire.encode(message)) for message in MESSAGES} == stored_frames(3)


def test_frames_of_format_2_are_read_and_whole_gradients_are_still_written_so():
    frames = stored_frames(2)
    read = {name: wire.decode(frame) for name, frame in frames.items()}
    assert all(type(message).__name__ == name for name, message in read.items())
    assert (read["Heartbeat"].progress.base_step, read["Hello"].protocol) == (5, 2)
    assert all(wire.encode(read[name]) == frames[name] for name in ("Gradients", "Chunk", "Request", "Reply"))


def test_frames_of_format_1_are_read_and_a_clients_are_still_written_so():
    frames = stored_frames(1)
    read = {name: wire.decode(frame) for name, frame in frames.items()}
    assert sorted([*read, "Total"]) == sorted(type(message).__name__ for message in MESSAGES)
    assert all(type(message).__name__ == name for name, message in read.items())
    assert (read["Heartbeat"].progress.frontier, read["Heartbeat"].tail[0].step, read["Hello"].protocol) == (
        8,
        2**40,
        1,
    )
    assert all(wire.encode(read[name]) == frames[name] for name in ("Request", "Reply", "Rejection"))


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_formats_request_is_served_and_its_peer_is_refused_by_name(make_group, version):
    lone, frames = make_group(1), stored_frames(version)
    pair = make_group(2, start=False)
    with zmq.Context() as context, context.socket(zmq.DEALER) as client, context.socket(zmq.ROUTER) as old:
        client.linger = old.linger = 0
        client.connect(lone.endpoints[0])
        client.send(frames["Request"])
        assert client.recv().startswith(b"LM\x01\x08") and lone.agree("finished")["step"] == 5
        old.bind(pair.endpoints[1])
        pair.start(0)
        while f"protocol version differs: got {version}, expected 3" not in pair.log(0):
            if old.poll(50):
                old.send_multipart([old.recv_multipart()[0], frames["Hello"]])


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_predicts_verifies_and_resumes(tmp_path, version):
    out = shutil.copytree(STORED / f"{version}/out", tmp_path / "out")
    for path in (STORED / "1/job.toml", EXAMPLES / "spirals.csv", EXAMPLES / "spirals_test.csv"):
        shutil.copy(path, tmp_path)
    job, outputs = tmp_path / "job.toml", (STORED / "1/outputs.json").read_text()
    assert mesh("predict", out, tmp_path / "spirals_test.csv", "--json") == outputs
    assert json.loads(mesh("verify", out, "--job", job, "--json"))["step"] == 40
    result = run(job, "--steps", 60, "--out", out)
    assert (result["digest"], result["peers"][0]["counters"]["steps"]) == (undisturbed(job, 60), 20)
    assert result["unaudited"] == [0, {1: 40, 2: 10}[version]]


@pytest.mark.parametrize("peers", [1, 2, 3])
def test_a_stored_run_in_fixed16_generates_verifies_and_resumes_on_any_peers(tmp_path, device, peers):
    folder = shutil.copytree(STORED / "2/fixed16", tmp_path / "stored")
    job, out, stored = folder / "job.toml", folder / "out", json.loads((folder / "expected.json").read_text())
    if peers == 1:
        options = "--prompt", "1 4 9", "--tokens", 20, "--seed", 1, "--device", device
        assert mesh("generate", out, *options) == stored["text"]
        assert stored["6"] in mesh("verify", out, "--job", job, "--device", device)
        (plain := folder / "plain.toml").write_text(job.read_text().replace("fixed16", "fp32"))
        assert "precision" in mesh("run", plain, "--steps", 12, "--out", out, fails=True)
    devices = ",".join([device, "cpu", device][:peers])
    assert (
        run(job, "--steps", 12, "--peers", peers, "--device", devices, "--out", out)["digest"] == stored["12"]
    )


def test_a_stored_run_on_a_table_predicts_and_resumes_to_its_early_stop(tmp_path, device):
    folder = shutil.copytree(STORED / "2/table", tmp_path / "stored")
    out, options = folder / "out", ("--weights", "best", "--probabilities", "--device", device)
    mesh("predict", out, folder / "table.csv", *options, "--out", tmp_path / "new.csv")
    assert (tmp_path / "new.csv").read_bytes() == (folder / "predictions.csv").read_bytes()
    result = run(folder / "job.toml", "--device", f"{device},cpu", "--out", out)
    assert result["digest"] == "d6b081bed20f8f3698bbe020afd0ab757fd8d7df526181d8382e9f353ddbad15"
    assert (result["step"], result["best_step"]) == (15, 3)
    assert (out / "best.safetensors").read_bytes() == (STORED / "2/table/out/best.safetensors").read_bytes()


def test_a_table_of_the_first_release_is_evaluated_and_described_as_before(tmp_path, make_group):
    out = shutil.copytree(STORED / "1/out", tmp_path / "out")
    figures = json.loads(mesh("evaluate", out, EXAMPLES / "spirals_test.csv", "--json"))
    with (EXAMPLES / "spirals_test.csv").open() as file:
        truth = [row["colour"] for row in csv.DictReader(file)]
    guesses = json.loads((STORED / "1/outputs.json").read_text())["classes"]
    assert figures["accuracy"] == sum(map(str.__eq__, truth, guesses)) / len(truth)
    for path in (STORED / "1/job.toml", EXAMPLES / "spirals.csv", EXAMPLES / "spirals_test.csv"):
        shutil.copy(path, tmp_path)
    client = make_group(1, tmp_path / "job.toml")[0]
    assert parse(Card, client.describe()) == read_card(out) and client.describe()["version"] == 1
    assert len(client.describe(whole=True)["features"]["encodings"]) == 2


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_pair_goes_on_from_where_it_was_stopped(make_group, version):
    group = make_group(2, start=False)
    for rank in group.ranks:
        shutil.copytree(STORED / f"{version}/cubic/{rank}", group.state(rank))
    step = checkpoints.listing(group.state(0))[0][1]
    group.start_all()
    rates = [(64, 0.01), (10**6, 0.002), (group[1].set_lr(0.004), 0.004)]
    assert rates[-1][0] < 10**6 and f"resuming from the checkpoint of step {step}" in group.log(0)
    group.until(0, lambda status: status["step"] > rates[-1][0])
    status = group.settle()
    assert status["digest"] == undisturbed(None, status["step"], 3, rates)


def test_a_stored_group_that_has_changed_its_members_goes_on_at_other_addresses(make_group):
    """Rank 0 has left, rank 1 began the group with it, and rank 2 has joined."""
    group = make_group(2, start=False)
    for rank in range(3):
        shutil.copytree(STORED / f"3/cubic/{rank}", group.state(rank))
    assert json.loads(mesh("verify", group.state(2), "--json"))["step"] == 192
    group.start(1)
    group.ready(1)
    assert group.join(1) == 2
    group[2].resume(until=300)
    group.until(1, lambda status: status["step"] == 300)
    status = group.agree("paused", 1, 2)
    assert (status["digest"], status["members"]) == (undisturbed(None, 300, 3, [(64, 0.01)]), [1, 2])
