"""Language models: their data, their training against PyTorch, and generation."""

import codecs
import json
import pydoc_data.topics
import shutil
import tomllib

import numpy as np
import pytest
import safetensors.numpy

from mesh.errors import BadValue
from mesh.kernels.basic.batches import gather
from mesh.kernels.core.backend import download
from mesh.views.api import Sampler, Sampling, define
from mesh.views.inference.saved import SavedNetwork
from mesh.views.programs import load_program
from tests.support.cases import BLOCK, layer
from tests.support.daemons import mesh, run
from tests.support.jobs import EXAMPLES, noise, train_alone, undisturbed, write_job

#: Python's own manual: some 450 KB of English that every installation has.
ENGLISH = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items())).encode()
#: The same bytes everywhere, for recorded digests.
BABBLE = bytes((np.abs(noise(1, 5000)) * 26 + 97).astype(np.uint8))
EVERY = [
    layer("embedding", dim=8),
    layer("position_embedding"),
    layer("repeat", times=1, layers=BLOCK),
    layer("dense", units=256),
]
NEXT = [layer("embedding", dim=8), layer("flatten"), layer("dense", units=256)]


def text_job(folder, text=BABBLE, layers=EVERY, data=(), **keys):
    job = write_job(folder, layers, data={"train": "text.txt", "context": 6, **dict(data)}, **keys)
    (folder / "text.txt").write_bytes(text)
    return job


def example_job(folder, text):
    (folder / "text.txt").write_bytes(text)
    return folder / shutil.copy(EXAMPLES / "gpt.toml", folder)


@pytest.fixture
def one_torch_thread():
    """PyTorch's threads spin while they wait for each other, on cores that other tests need."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.needs("torch")
def test_the_example_follows_a_pytorch_twin(tmp_path, device, one_torch_thread):
    import torch

    from tests.support import twin

    job = example_job(tmp_path, ENGLISH)
    layers, replica = tomllib.loads(job.read_text())["model"]["layers"], train_alone(job, 0, device=device)
    program, backend = replica.program, replica.program.backend
    weights = {
        key: torch.tensor(value).double().requires_grad_() for key, value in program.serving.weights().items()
    }
    stepper, losses = torch.optim.AdamW(weights.values(), betas=(0.9, 0.99), weight_decay=0.1), []
    for step in range(20):
        cursor = backend.upload(np.array(program.schedule.at(step)))
        x, y = backend.zeros((32, 64)), backend.zeros((32, 64))
        backend.bind([gather(program.source.train.x, cursor, x), gather(program.source.train.y, cursor, y)])()
        x, y = download(backend, x), download(backend, y)
        assert (x[:, 1:] == y[:, :-1]).all() and bytes([*x[0].astype(int), int(y[0, -1])]) in ENGLISH
        stepper.param_groups[0]["lr"] = 0.003 * (step + 1) / 100
        stepper.zero_grad()
        loss = twin.LOSSES["cross_entropy"](twin.forward(layers, weights, torch.tensor(x)), torch.tensor(y))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        stepper.step()
        losses.append(loss.item())
    while replica.step < 20:
        replica.run_alone(20)
    np.testing.assert_allclose(replica.page.losses[:20], losses, rtol=1e-5)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_example_beats_a_bigram_model_on_english(tmp_path, device):
    tokens = np.frombuffer(ENGLISH, np.uint8)
    train, test = np.split(tokens, [len(tokens) - len(tokens) // 10])
    counts = np.zeros((256, 256))
    np.add.at(counts, (train[:-1], train[1:]), 1)
    tables = ((counts + k) / (counts + k).sum(axis=1, keepdims=True) for k in (0.001, 0.01, 0.1, 1))
    bigram = min(-np.log(table[test[:-1], test[1:]]).mean() for table in tables)
    ours = train_alone(example_job(tmp_path, ENGLISH), 300, device=device).program.serving.evaluate()[
        "test_loss"
    ]
    print(f"bigram {bigram:.3f}, ours {ours:.3f}")
    assert ours < bigram - 0.1


@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu,cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_same_weights_and_text_everywhere(tmp_path, devices):
    where = "--device", devices, "--peers", devices.count(",") + 1, "--out", tmp_path / "out"
    assert run(example_job(tmp_path, BABBLE), "--steps", 20, *where)["digest"][:16] == "054d10a8dfe90acb"
    settings = "--prompt", "abc", "--tokens", 80, "--seed", 7, "--top-p", 0.5, "--repeat-penalty", 1.1
    text = mesh("generate", tmp_path / "out", *settings, "--device", devices.split(",")[0])
    assert text == "cdwtsqhinixlnsowpvllcowucokrjpjswufxxtrmotnktmxbbhpmqrvdshdtuvjkdvlxupufctbhilqu\n"


@pytest.mark.parametrize("layers", [EVERY, NEXT], ids=["every position", "next token"])
def test_the_held_out_loss_counts_each_token_once(tmp_path, layers, device):
    program = train_alone(text_job(tmp_path, layers=layers, data={"holdout": 0.2}), 3, device=device).program
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(BABBLE[4000:], np.uint8), 7)
    x, y = (windows[::6, :6], windows[::6, 1:]) if layers is EVERY else (windows[:, :6], windows[:, 6])
    loss = define(layers, [6], loss="cross_entropy", vocabulary=256)(
        *program.serving.weights().values(), x, y
    )
    assert (
        program.serving.evaluate()["test_loss"] == pytest.approx(loss, rel=1e-6)
        and program.schedule.epoch_examples == 3994
    )


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32", "uint32", "int64"])
def test_ids_of_any_type_train_as_the_same_text_does(tmp_path, dtype, device):
    job = text_job(tmp_path / "ids", data={"train": "ids.npy", "vocabulary": 256})
    np.save(tmp_path / "ids/ids.npy", np.frombuffer(BABBLE, np.uint8).astype(dtype))
    assert undisturbed(job, 3, device=device) == undisturbed(text_job(tmp_path, codecs.BOM_UTF8 + BABBLE), 3)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"text": b""}, "is empty"),
        ({"text": b"too short"}, "a context of 6 needs 7"),
        ({"text": ("naïve" * 9).encode("utf-16")}, "not text in UTF-8"),
        ({"data": {"train": "ids.npy"}}, "data.vocabulary must say"),
        ({"data": {"train": "ids.npy", "vocabulary": 90}}, "token 99 is 99, but data.vocabulary is 90"),
        ({"data": {"train": "absent.txt"}}, "cannot read"),
        ({"data": {"scale": 0.5}}, "cannot be scaled"),
        ({"layers": NEXT[:2]}, r"\(48,\).*\(256,\).*\(6, 256\)"),
        ({"layers": NEXT[2:]}, "start with an embedding"),
    ],
)
def test_bad_text_jobs_are_refused(tmp_path, keys, words):
    np.save(tmp_path / "ids.npy", np.arange(100))
    with pytest.raises(BadValue, match=words):
        load_program(text_job(tmp_path, **keys), "cpu")


@pytest.mark.parametrize("layers", [EVERY, NEXT], ids=["every position", "next token"])
@pytest.mark.parametrize("prompt", [b"", b"ab", b"abcdef", b"a prompt beyond the context"])
def test_the_decode_loop_is_the_model_and_the_sampler_by_turns(tmp_path, backend, layers, prompt):
    program = train_alone(text_job(tmp_path, layers=layers), 5).program
    request, weights = Sampling(0.9, 9, 0.9, 1.3, 5, 3, budget=70), program.serving.weights()
    model, sampler, seen = define(layers, [6], vocabulary=256), Sampler(256, request), list(prompt or b"\n")
    while not sampler.stopped:
        window, padding = seen[-6:], [10] * (6 - len(seen))
        logits = model(*weights.values(), [window + padding if layers is EVERY else padding + window])[0]
        seen.append(sampler.draw(logits[len(window) - 1] if layers is EVERY else logits))
    card = program.serving.card
    batches = SavedNetwork(card.model, card.features, weights, backend).generate(prompt, request)
    assert [token for batch in batches for token in batch] == seen[-70:]


def test_generate_prints_only_text_stops_and_refuses(tmp_path):
    cycle = "é\x1b[2J\x9b\r\tz\n".encode()
    job, out = text_job(tmp_path, cycle * 50, NEXT, optimizer={"lr": 0.02}), tmp_path / "out"
    run(job, "--steps", 150, "--peers", 1, "--out", out)
    greedy = "generate", out, "--prompt", cycle.decode(), "--temperature", 0, "--tokens"
    assert mesh(*greedy, 2 * len(cycle)) == "é\\x1b[2J\\x9b\\r\tz\n" * 2 + "\n"
    assert json.loads(mesh(*greedy, 99, "--end-token", 27, "--json")) == {
        "tokens": [195, 169, 27],
        "text": "é",
    }
    assert "seed must be at least 1" in mesh(*greedy, 1, "--seed", 0, fails=True)
    weights = safetensors.numpy.load_file(out / "weights.safetensors")
    weights["2.bias"][200] = np.nan
    safetensors.numpy.save_file(weights, out / "weights.safetensors")
    assert "is NaN" in mesh(*greedy, 5, fails=True)


def test_generate_speaks_ids_to_a_model_of_ids(tmp_path):
    np.save(tmp_path / "ids.npy", np.arange(3000) % 300)
    layers = [*NEXT[:2], layer("dense", units=300)]
    job = text_job(
        tmp_path, layers=layers, data={"train": "ids.npy", "vocabulary": 300}, optimizer={"lr": 0.02}
    )
    run(job, "--steps", 300, "--peers", 1, "--out", tmp_path / "out")
    greedy = "generate", tmp_path / "out", "--temperature", 0, "--tokens", 3, "--prompt"
    assert mesh(*greedy, "292 293 294 295 296 297") == "298 299 0\n"
    assert "outside the vocabulary" in mesh(*greedy, "300", fails=True) and "as ids" in mesh(
        *greedy, "a", fails=True
    )
