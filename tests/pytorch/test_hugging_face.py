"""The two Hugging Face examples, with tiny models of their classes, and as slow tests with the real ones."""

import json
import pydoc_data.topics
import runpy
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from mesh.torch import join, model_loss
from mesh.views.spec.job import read_job
from tests.support.fleet import finish
from tests.support.jobs import EXAMPLES, train_alone

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
pytestmark = pytest.mark.needs("peft")
TEXT = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))[:20_000]


def write_tiny_models(folder):
    """`from_pretrained` takes a folder of the name before it asks the hub."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    words = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.WordLevelTrainer(
        vocab_size=900, special_tokens=["[PAD]", "[UNK]"], show_progress=False
    )
    words.train_from_iterator([TEXT, 9 * (EXAMPLES / "sentences.py").read_text()], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    sizes = {"vocab_size": 900, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    for name, model in {
        "distilgpt2": transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)),
        "distilbert-base-uncased": transformers.DistilBertModel(
            transformers.DistilBertConfig(hidden_dim=16, **sizes)
        ),
    }.items():
        for part in (model, tokenizer):
            part.save_pretrained(folder / "distilbert" / name)


@pytest.fixture(params=["tiny", pytest.param("real", marks=[pytest.mark.slow, pytest.mark.timeout(1800)])])
def folder(request, tmp_path, monkeypatch):
    (folder := tmp_path / "examples").mkdir()
    monkeypatch.chdir(folder)
    for name in ("lora.py", "sentences.py", "sentences.toml"):
        shutil.copy(EXAMPLES / name, folder)
    (folder / "text.txt").write_text(TEXT)
    if request.param == "tiny":
        write_tiny_models(folder)
    return folder


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def assert_the_tokenizer_is_saved(folder, name):
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(source) for source in (folder, name))
    assert ours(TEXT[:500])["input_ids"] == theirs(TEXT[:500])["input_ids"]


def test_lora_has_the_same_bytes_on_1_2_and_3_peers_and_peft_loads_them(folder, make_fleet, device):
    script, arguments = folder / "lora.py", ("text.txt", "--steps", 12, "--out")
    finish("run", script, "--peers", 2, "--device", device, "--out", 2, "--", *arguments, 2, folder=folder)
    make_fleet(1, script, *arguments, 1, cwd=folder, device=device).begin().wait()
    make_fleet(3, script, *arguments, 3, cwd=folder, device=device).through_a_kill(4).wait()
    assert len({(folder / name / "weights.safetensors").read_bytes() for name in "123"}) == 1

    finish("export", 2, "--format", "pretrained", "--out", "adapter", folder=folder)
    model, weights = (
        peft.AutoPeftModelForCausalLM.from_pretrained("adapter"),
        load_file("2/weights.safetensors"),
    )
    assert all(value.equal(weights[name]) for name, value in model.state_dict().items())
    adapters = [value for name, value in weights.items() if "lora_" in name]
    assert all(value.any() for value in adapters)
    assert_the_tokenizer_is_saved("adapter", "distilbert/distilgpt2")
    # The adapters and Adam's two moments of them, beside the layout and the latest losses.
    sizes = {path.stat().st_size for path in folder.glob("2/state/*/*/*.ckpt")}
    assert 0 < max(sizes) - 3 * sum(value.nbytes for value in adapters) < 10_000


def test_lora_follows_the_plain_loop(folder):
    example, steps = runpy.run_path("lora.py"), 8
    rows = example["paragraphs"]("text.txt")[: example["BATCH"]]
    assert len({len(row) for row in rows}) > 2

    def update(model, optimizer, schedule):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()

    model, plain = (without_dropout(example["build"]()) for _ in range(2))
    (optimizer, schedule), theirs = (example["optimizer_of"](each, steps) for each in (model, plain))
    settings = {"batch": len(rows), "steps": steps, "collate": example["pad"], "state": [schedule]}
    loss, losses = model_loss(model), []
    for step in join(model, optimizer, rows, **settings):
        losses.append(step.backward(loss))
        update(model, optimizer, schedule)
    for value in losses:
        plain.zero_grad()
        (expected := plain(**example["pad"](rows)).loss).backward()
        update(plain, *theirs)
        assert value == pytest.approx(expected.item(), rel=2e-5)
    assert losses[-1] < losses[0] * (1 - 2e-4)


def test_sentences_have_the_same_bytes_on_1_2_and_3_peers_and_transformers_loads_them(
    folder, make_fleet, device
):
    job = folder / "sentences.toml"
    said = finish("run", job, "--peers", 1, "--device", device, "--out", 1, "--json", folder=folder)
    result = json.loads(said.splitlines()[-1])
    assert result["step"] == 20 and (result["test_accuracy"] > 0.9 or (folder / "distilbert").exists())
    for peers in (2, 3):
        fleet = make_fleet(peers, job, cwd=folder, device=device)
        fleet.through_a_kill(9) if peers == 2 else fleet.begin()
        fleet.until(0, lambda status: status["state"] == "finished")
        fleet[0].export(folder / str(peers))
        fleet.close()
    assert len({(folder / name / "weights.safetensors").read_bytes() for name in "123"}) == 1

    finish("export", 1, "--format", "pretrained", "--out", "model", folder=folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained("model")
    weights, example = load_file("1/weights.safetensors"), runpy.run_path("sentences.py")
    assert all(value.equal(weights[name]) for name, value in model.state_dict().items())
    assert_the_tokenizer_is_saved("model", example["NAME"])

    expected = model(**(batch := example["pad"](example["test_set"]())))
    assert result["test_loss"] == pytest.approx(expected.loss.item(), rel=1e-3)
    np.savez(folder / "inputs.npz", **batch)
    for inputs in ("inputs.npz", "sentences.py:test_set"):
        finish("predict", 1, inputs, "--out", "outputs.npz", folder=folder)
        np.testing.assert_allclose(np.load("outputs.npz")["logits"], expected.logits.detach(), atol=1e-4)


def test_sentences_follow_the_plain_loop(folder):
    source = folder / "sentences.py"
    calm = "num_labels=2, dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0"
    source.write_text(source.read_text().replace("num_labels=2", calm))
    example, job = runpy.run_path(source), read_job(folder / "sentences.toml")
    replica, plain, dataset = (
        train_alone(folder / "sentences.toml", 0),
        example["build"](),
        example["train_set"](),
    )
    plain.load_state_dict({name: torch.tensor(v) for name, v in replica.program.serving.weights().items()})
    vectors, matrices = ([p for p in plain.parameters() if (p.dim() > 1) == side] for side in (False, True))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    optimizer, feed = torch.optim.AdamW(groups, job.optimizer.lr), replica.program.source._feed
    warmup, end = job.optimizer.warmup, replica.end
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: (step + 1) / warmup if step < warmup else (end - step) / (end - warmup)
    )
    for step in range(10):
        replica.run_alone(step + 1)
        optimizer.zero_grad()
        batch = example["pad"]([dataset[index] for index in feed.indices(feed.schedule.at(step))])
        (expected := plain(**batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), job.optimizer.clip)
        optimizer.step()
        schedule.step()
        assert replica.losses(1) == [pytest.approx(expected.item(), rel=1e-4)]
