"""What keeps a large model's memory small changes no bits. Here each way is forced on a small one."""

import math
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, strategies

from mesh.kernels import DeviceError
from mesh.kernels.basic.checksum import ROW
from mesh.kernels.basic.elementwise import Elementwise, elementwise
from mesh.kernels.core.backend import download
from mesh.kernels.devices import open_backend
from mesh.kernels.linalg.matmul import product
from mesh.tree import subtrees
from mesh.views.api import Sampler, Sampling, define
from mesh.views.engine.placement import place
from mesh.views.engine.plan import Arena, Plan
from mesh.views.inference.saved import SavedNetwork
from mesh.views.programs import load_program
from mesh.views.training import head, updater
from mesh.views.training.freezer import Freezer
from tests.support.cases import GPT, layer
from tests.support.emulator import EmulatedBackend
from tests.support.jobs import noise, train_alone, undisturbed, write_job

PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "fixed16"])


def language_job(folder, layers, context, vocabulary, windows=9, model=(), **keys):
    folder.mkdir(exist_ok=True)
    np.save(folder / "ids.npy", np.random.default_rng(1).integers(vocabulary, size=context + windows))
    data = {"train": "ids.npy", "vocabulary": vocabulary, "context": context, "holdout": 0.0}
    return write_job(
        folder, data=data, model={"loss": "cross_entropy", "layers": layers, **dict(model)}, **keys
    )


@pytest.fixture
def open_with(monkeypatch):
    """Gives programs one backend, with some fields changed."""

    def change(device, **fields):
        backend = EmulatedBackend() if device == "emulated" else open_backend(device)
        vars(backend).update(fields)
        monkeypatch.setattr("mesh.views.programs.open_backend", lambda *_: backend)
        return backend

    return change


DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.gpu),
    pytest.param("emulated", marks=pytest.mark.slow),
]


@PRECISIONS
@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    ("last", "freeze", "pass_bytes"),
    [({}, [], 0), ({}, [], 1 << 30), ({"bias": False, "norm": "sn"}, ["0"], 0), ({}, ["2.weight"], 0)],
)
def test_a_head_in_stretches_has_the_bits_of_a_whole_one(
    tmp_path, monkeypatch, open_with, where, precision, last, freeze, pass_bytes
):
    """A shard's 2,331 rows lie in several pieces of both its sums, and the second batch has padding."""
    layers = [layer("embedding", dim=9), layer("relu"), layer("dense", units=70, **last)]
    job = language_job(
        tmp_path, layers, 333, 70, 22, {"freeze": freeze}, batch=14, shards=2, precision=precision
    )
    whole, stretches = undisturbed(job, 3), []
    as_on_a_gpu = {"row_floats": 32, "quantizes_both_ways": True}
    open_with(where, pass_bytes=pass_bytes, **(as_on_a_gpu if pass_bytes or last else {"row_floats": 1}))
    monkeypatch.setattr("mesh.views.training.passes.stretch_rows", lambda *_: stretches.append(1) or 384)
    assert undisturbed(job, 3) == whole and stretches


def test_a_head_in_stretches_is_handed_on_only_once_it_is_final(tmp_path, monkeypatch):
    monkeypatch.setattr(head, "_LEAST_BYTES", 0)
    layers = [layer("embedding", dim=40), layer("dense", units=5000)]
    program = load_program(language_job(tmp_path, layers, 300, 5000, batch=8, shards=4), "cpu")
    whole, staged, seen = *np.full((2, program.width), np.nan, np.float32), []
    program.compute(0, (0, 4), whole)
    program.compute(0, (0, 4), staged, lambda start: seen.append((start, staged[start:].tobytes())))
    assert seen[0][0] > 0 and seen == [(start, whole[start:].tobytes()) for start, _ in seen]


@PRECISIONS
def test_a_pass_takes_memory_for_neither_the_contexts_square_nor_all_logits(tmp_path, precision):
    def size(context, vocabulary):
        layers = [layer("embedding", dim=64), layer("attention", heads=4), layer("dense", units=vocabulary)]
        job = language_job(tmp_path, layers, context, vocabulary, batch=1, shards=1, precision=precision)
        return load_program(job, "cpu").source.pass_bytes(1, 1)

    assert size(8192, 5) < 4.5 * size(2048, 5)
    assert size(8192, 50_000) < 4 * 8192 * 50_000 / 5


def test_attention_leaves_out_its_causal_half(cpu, monkeypatch):
    bound, bind = [], type(cpu).bind
    monkeypatch.setattr(
        type(cpu), "bind", lambda self, launches: bound.extend(launches) or bind(self, launches)
    )
    attention = define([layer("attention", heads=1)], (2048, 2))
    attention(*attention.initial().values(), noise(1, 1, 2048, 2))
    products = sum(math.prod(map(x.scalars.get, "mnk")) for x in bound if x.kernel is product)
    assert 0.5 < products / (2 * 2048 * 2048 * 2) < 0.54


@given(strategies.lists(strategies.tuples(*[strategies.integers(0, 11)] * 2), min_size=1, max_size=30))
def test_buffers_that_live_at_one_time_never_overlap(cpu, pairs):
    plan = Plan(Arena(cpu))
    buffers = [plan.buffer(100_000 * (1 + 7 * number % 12)) for number in range(12)]
    views = [[buffers[number].narrow(0, 0, 1) for number in pair] for pair in pairs]
    offsets, size = place([elementwise(Elementwise.COPY, *pair) for pair in views], {buffers[0].memory})
    for time in range(len(pairs)):
        earlier, later = (
            {number for pair in part for number in pair} for part in (pairs[: time + 1], pairs[time:])
        )
        live = sorted((offsets[m := buffers[number].memory], m.size) for number in earlier & (later | {0}))
        assert all(
            start + length <= end
            for (start, length), (end, _) in zip(live, [*live[1:], (size, 0)], strict=True)
        )


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(
    "optimizer",
    [
        {"type": "sgd"},
        {"type": "sgd", "momentum": 0.9},
        {"type": "adamw", "no_decay": ["vectors"], "clip": 0.1},
    ],
)
def test_an_update_in_place_has_the_same_bits_and_a_bad_one_changes_nothing(
    tmp_path, monkeypatch, open_with, where, optimizer
):
    layers = [layer("dense", units=600), layer("batch_norm"), layer("dense", units=3)]
    job = write_job(tmp_path, layers, optimizer=optimizer, shards=7)
    expected = undisturbed(job, 5)
    open_with(where, pass_bytes=0)
    monkeypatch.setattr(updater, "_LEAST_IN_PLACE_BYTES", 0)
    program = (replica := train_alone(job, 4)).program
    assert program._updater.state is program._updater._other
    nodes = (*subtrees(7, (0, 4)), *subtrees(7, (4, 7)))
    parts, before = [replica.compute(node) for node in nodes], bytes(program.save()[0])
    for at in (0, 4321, -2, -1):
        spoilt = parts[0].copy()
        spoilt[at] = np.inf
        assert not program.apply(4, nodes, [spoilt, *parts[1:]]) and bytes(program.save()[0]) == before
    assert replica.apply(dict(zip(nodes, parts, strict=True))) and replica.snapshot().digest.hex() == expected


def test_a_checksum_is_the_same_on_every_device_and_tells_each_change(backend, cpu):
    def checksum(x, where=backend):
        return Freezer(where).checksum(where.upload(x))

    x = noise(1, 2 * ROW + 77)
    changed = [x.copy() for _ in range(5)]
    changed[0].view(np.uint32)[-1] ^= 1
    changed[1][[5, 6]], changed[2][[5, ROW + 5]], changed[3][[8, 9]] = x[[6, 5]], x[[ROW + 5, 5]], -x[[8, 9]]
    assert len(set(map(checksum, changed))) == 5 and checksum(changed[4]) == checksum(x, cpu)


def test_a_copy_from_the_device_is_compared_with_the_checksum(cpu, monkeypatch):
    x, freezer = noise(1, 3 * ROW + 5), Freezer(cpu)
    monkeypatch.setattr(cpu, "freeze", lambda *_: iter(np.split(x, [2 * ROW])))
    freezer.checksum(state := cpu.upload(x.copy()))
    assert b"".join(freezer.freeze(state)) == x.tobytes()
    x[-1] *= -1
    with pytest.raises(DeviceError, match="fails the checksum"):
        list(freezer.freeze(state))


@pytest.mark.gpu
def test_a_frozen_state_is_copied_out_by_another_thread_while_the_state_moves_on(cuda):
    freezer, x = Freezer(cuda), noise(1, 20_000_003)
    freezer.checksum(state := cuda.upload(x))
    pieces = freezer.freeze(state)
    cuda.bind([elementwise(Elementwise.FILL, state)])()
    with ThreadPoolExecutor() as pool:
        assert pool.submit(lambda: b"".join(map(bytes, pieces))).result() == x.tobytes()


def test_a_lone_peers_graph_shares_the_memory_of_its_pass(tmp_path, open_with, device, monkeypatch):
    blocks, memory = set(), Arena.memory
    monkeypatch.setattr(Arena, "memory", lambda *given: blocks.add(block := memory(*given)) or block)
    open_with(device, pass_bytes=1 << 30)
    layers = [layer("dense", units=4000), layer("tanh"), layer("dense", units=3)]
    load_program(write_job(tmp_path, layers, batch=512, optimizer={"clip": 1.0}), device)
    assert len(blocks) == 1


def test_a_model_that_does_not_fit_is_told_its_bytes_and_the_shards_that_would(tmp_path, open_with, device):
    def load(shards, capacity):
        open_with(device, capacity=capacity)
        layers = [layer("dense", units=4000), layer("tanh"), layer("dense", units=3)]
        return load_program(write_job(tmp_path, layers, batch=4096, shards=shards), device)

    with pytest.raises(DeviceError) as refusal:
        load(1, 40_000_000)
    found = re.search(
        r"needs ([\d,]+) bytes.* has 40,000,000. Use more shards: with (\d+),", str(refusal.value)
    )
    assert int(found[1].replace(",", "")) > 2 * 4 * 4096 * 4000 and load(int(found[2]), 40_000_000).run_alone(
        0, 1
    )
    with pytest.raises(DeviceError, match="Use more shards"):
        load(int(found[2]) // 2, 40_000_000)
    with pytest.raises(DeviceError, match="More shards would not help"):
        load(1, 1_000_000)


@PRECISIONS
@pytest.mark.parametrize("known", [1, 125])
def test_generating_with_the_cache_gives_the_whole_models_tokens_from_less_work(
    tmp_path, backend, monkeypatch, precision, known
):
    layers = [*GPT[:-1], layer("attention", heads=1), layer("dense", units=11, norm="sn")]
    program = train_alone(language_job(tmp_path, layers, 140, 11, batch=2, precision=precision), 2).program
    request, weights, card = (
        Sampling(3, seed=4, budget=150 - known),
        program.serving.weights(),
        program.serving.card,
    )
    model, sampler = define(layers, [140], vocabulary=11, precision=precision), Sampler(11, request)
    seen, rows = [place % 11 for place in range(known)], []
    while not sampler.stopped:
        window = seen[-140:]
        rows.append(model(*weights.values(), [window + [0] * (140 - len(window))])[0, len(window) - 1])
        seen.append(sampler.draw(rows[-1]))
    ran, bind = [], type(backend).bind

    def counting(self, launches):
        run, draws = bind(self, launches), [x for x in launches if x.kernel.name == "sampling.draw"]
        return lambda: (run(), ran.extend(download(self, x.arguments["logits"]) for x in draws))

    monkeypatch.setattr(type(backend), "bind", counting)
    batches = SavedNetwork(card.model, card.features, weights, backend, precision).generate(
        seen[:known], request
    )
    assert [token for batch in batches for token in batch] == seen[known:]
    assert [len(logits) for logits in ran] == [1] * (141 - known) + [140] * 9
    assert [logits[-1].tobytes() for logits in ran] == [row.tobytes() for row in rows]


@pytest.mark.needs("torch")
def test_no_gradient_of_a_gpt_with_50_000_tokens_is_further_from_float64_than_in_tf32(device):
    import torch

    from tests.support import twin
    from tests.support.tf32 import tf32

    block = [layer("layer_norm"), layer("attention", heads=2), layer("add", from_="input", name="attended")]
    block += [layer("layer_norm"), layer("dense", units=512), layer("gelu"), layer("dense", units=128)]
    layers = [layer("embedding", dim=128), layer("position_embedding")]
    layers += [layer("repeat", times=2, layers=[*block, layer("add", from_="attended")])]
    layers += [layer("layer_norm"), layer("dense", units=50_000, bias=False)]
    ids = np.random.default_rng(1).zipf(1.2, (2, 129)) % 50_000
    loss = define(layers, [128], loss="cross_entropy", vocabulary=50_000, device=device, precision="fixed16")
    weights = loss.initial()

    def gradients(dtype):
        own = {name: torch.tensor(value, dtype=dtype, requires_grad=True) for name, value in weights.items()}
        total = twin.LOSSES["cross_entropy"](
            twin.forward(layers, own, torch.tensor(ids[:, :-1])), torch.tensor(ids[:, 1:])
        )
        return [each.numpy() for each in torch.autograd.grad(total, [*own.values()])]

    ours, right = loss.grad()(*weights.values(), ids[:, :-1], ids[:, 1:]), gradients(torch.float64)
    with tf32("cpu"):
        theirs = gradients(torch.float32)
    for name, mine, rival, exact in zip(weights, ours, theirs, right, strict=True):
        assert np.linalg.norm(mine - exact) < np.linalg.norm(rival - exact), name
