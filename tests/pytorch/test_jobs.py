"""Users' PyTorch models: the same bits on any peers and through a kill, and PyTorch's own results."""

import json
import re
import runpy
import shutil
import sys

import numpy as np
import pytest

from mesh.errors import BadValue
from mesh.kernels.common.counter import shuffled_range
from mesh.peers.cli.verify import verify
from mesh.peers.fingerprint import difference_from_stored, first_difference
from mesh.views.data.datasets import split
from mesh.views.programs import StoredJob, build_program, evaluate_model, load_program
from mesh.views.spec.fingerprint import EXAMPLES_KEY
from mesh.views.spec.job import read_job
from mesh.views.spec.saved import Origin
from tests.pytorch.torch_jobs import PLAIN, loaded, torch_job
from tests.support.daemons import mesh, run
from tests.support.fleet import finish
from tests.support.jobs import EXAMPLES, noise, train_alone

torch = pytest.importorskip("torch")
EXAMPLE = EXAMPLES / "residual.toml"


def test_the_same_weights_on_1_2_and_3_peers_and_they_load(tmp_path, device):
    from safetensors.numpy import load_file

    outs = [tmp_path / str(peers) for peers in (1, 2, 3)]
    for out in outs:
        result = run(EXAMPLE, "--steps", 60, "--peers", out.name, "--device", device, "--out", out)
    assert len({(out / "weights.safetensors").read_bytes() for out in outs}) == 1
    assert json.loads(mesh("verify", out, "--device", device, "--json"))["digest"] == result["digest"]
    module = loaded(EXAMPLES / "residual.py", load_file(out / "weights.safetensors")).eval()
    assert module[1].inner[1].num_batches_tracked == 60 and result["test_loss"] < 0.6
    np.save(tmp_path / "x.npy", x := noise(1, 5, 1, 64))
    outputs = json.loads(mesh("predict", out, tmp_path / "x.npy", "--json"))["outputs"]
    np.testing.assert_allclose(outputs, module(torch.tensor(x)).detach(), atol=1e-5)


def test_a_kill_cover_a_rejoin_and_a_new_rate(make_group, device):
    group = make_group(2, EXAMPLE, on_loss="cover", timeout=1, device=device)
    group[0].init(steps=60, paused=True)
    group[1].set_lr(0.003, at_step=30)
    group[0].resume(until=25)
    group.advance(1, 1)
    group.kill(0)
    group[1].resume(until=50)
    assert group.until(1, lambda status: status["step"] == 50)["covering"] == [0]
    group[1].evaluate(), group[1].predict(noise(1, 2, 1, 64))
    shutil.rmtree(group.state(0))
    group.start(0)
    group.until(0, lambda status: status["step"] == 50)
    group[1].resume()
    expected = train_alone(EXAMPLE, 60, rates=[(30, 0.003)], device=device).snapshot().digest.hex()
    assert group.agree("finished")["digest"] == expected


@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_the_loss_follows_a_plain_loop(tmp_path, device, loss):
    x, y = noise(1, 130, 7), noise(2, 130, 3)
    y = y.argmax(1) if loss == "cross_entropy" else y
    job = torch_job(tmp_path, loss=loss, x=x, y=y, optimizer={"type": "adamw", "lr": 0.01, "clip": 0.5})
    module = loaded(
        tmp_path / "model.py", train_alone(job, 0, device=device).program.serving.weights()
    ).double()
    ours, optimizer = train_alone(job, 20, device=device), torch.optim.AdamW(module.parameters(), 0.01)
    score = torch.nn.functional.cross_entropy if loss == "cross_entropy" else torch.nn.functional.mse_loss
    x, y = torch.tensor(x).double(), torch.tensor(y if loss == "cross_entropy" else y.astype(float))
    for step in range(20):
        key, start, count, _ = ours.program.schedule.at(step)
        chosen = shuffled_range(key, start, start + count, 130)
        optimizer.zero_grad()
        (value := score(module(x[chosen]), y[chosen])).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        optimizer.step()
        assert ours.page.losses[step] == pytest.approx(value.item(), rel=1e-4)
    assert ours.program.serving.evaluate()["test_loss"] == pytest.approx(score(module(x), y).item(), rel=1e-4)


AWKWARD = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(256, 8, sparse=False), nn.Linear(8, 256)
        self.head.weight = self.tokens.weight
        self.unused, self.frozen, self.rnn = nn.Linear(2, 2), nn.Linear(8, 8), nn.GRU(8, 8, batch_first=True)
        self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
        self.register_buffer("large", torch.tensor(2**40 + 1))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen = self.seen + 1
        return self.head(self.frozen(self.rnn(self.tokens(x))[0]))

build = Model
"""


def test_tied_unused_frozen_and_constant_tensors_on_text(tmp_path, device):
    (tmp_path / "text.txt").write_text("to be or not to be " * 30)
    data = {"train": "text.txt", "context": 6}
    job = torch_job(tmp_path, AWKWARD, model={"freeze": ["frozen"]}, data=data, optimizer={"lr": 0.02})
    before, after = (train_alone(job, steps, device=device).program for steps in (0, 8))
    first, last = before.serving.weights(), after.serving.weights()
    same = {name for name in first if first[name].tobytes() == last[name].tobytes()}
    assert same == {"mask", "large", "unused.weight", "unused.bias", "frozen.weight", "frozen.bias"}
    assert (last["head.weight"] == last["tokens.weight"]).all() and last["seen"] == 8
    assert after.width == 256 * 8 + 256 + 6 + 432 + 1 + 2
    assert after.serving.evaluate()["test_loss"] < before.serving.evaluate()["test_loss"]
    assert loaded(tmp_path / "model.py", last).large == 2**40 + 1


def test_images_come_channels_first_and_shards_draw_their_own_noise(tmp_path):
    source = """
    draws = []
    class Model(nn.Conv2d):
        def forward(self, x):
            draws.append(torch.rand(1).item())
            return super().forward(x).mean((2, 3))
    def build(): return Model(2, 3, 3)
    """
    program = train_alone(torch_job(tmp_path, source, x=noise(1, 128, 5, 4, 2), shards=4), 0).program
    draws = program.source._loaded.user.module.forward.__globals__["draws"]
    draws.clear()
    assert program.run_alone(0, 1) == program.run_alone(1, 1) == 1 and len(set(draws)) == 8


def test_shards_are_even_and_added_by_the_fixed_tree(tmp_path, device):
    source = """
    rows = []
    class build(nn.Linear):
        def __init__(self): super().__init__(7, 3)
        def forward(self, x):
            rows.append(len(x))
            return super().forward(x)
    """
    program = load_program(torch_job(tmp_path, source, shards=7), device)
    rows = program.source._loaded.user.module.forward.__globals__["rows"]
    whole, expected, *parts = np.empty((9, program.width), np.float32)
    rows.clear()
    program.compute(0, (0, 7), whole)
    assert rows == [4, 5, 4, 5, 4, 5, 5]
    shards = tuple((shard, shard + 1) for shard in range(7))
    for shard, part in zip(shards, parts, strict=True):
        program.compute(0, shard, part)
    program.reduce(shards, parts, expected)
    assert whole.tobytes() == expected.tobytes()


def test_several_inputs_and_a_start_from_saved_weights(tmp_path):
    from safetensors.numpy import save_file

    source = """
    class Model(nn.Bilinear):
        def forward(self, a, b): return super().forward(a, b)
    def build(): return Model(2, 3, 1)
    def data(): return [({"a": torch.rand(2), "b": torch.rand(3)}, float(i % 2)) for i in range(40)]
    """
    save_file({"bias": np.full(1, 5, np.float32)}, tmp_path / "start.safetensors")
    job = torch_job(
        tmp_path, source, "mse", {"weights": "start.safetensors"}, data={"train": "model.py:data"}
    )
    program = train_alone(job, 3).program
    assert 4.99 < program.serving.weights()["bias"] < 5
    with pytest.raises(BadValue, match="several inputs"):
        program.serving.predict(noise(1, 1, 1))


def test_peers_compare_the_source_the_threads_and_the_build(tmp_path, make_group, monkeypatch):
    def fingerprint(name, width=16, threads=1):
        job = torch_job(tmp_path / name, f"import {name}_sizes\n{PLAIN}")
        (tmp_path / name / f"{name}_sizes.py").write_text(f"WIDTH = {width}\n")
        found = load_program(job, "cpu", threads).fingerprint
        return {
            key.replace(f"{name}_sizes", "x_sizes"): value
            for key, value in found.items()
            if "model.py" not in key
        }

    ours = fingerprint("a")
    assert not first_difference(ours, fingerprint("b"))
    assert "the source of x_sizes.py differs" in first_difference(ours, fingerprint("c", width=17))
    assert "--threads differs: 1 here, 2 there" in first_difference(ours, fingerprint("d", threads=2))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "Z13")
    assert "the device kind differs" in first_difference(ours, fingerprint("e"))
    monkeypatch.setattr(torch, "__version__", "1.0")
    assert "the PyTorch build differs" in first_difference(ours, fingerprint("f"))
    group = make_group(2, torch_job(tmp_path / "one"), start=False)
    group.start(0)
    group.ready(0)
    group.start(1, torch_job(tmp_path / "other", PLAIN.replace("Tanh", "ReLU")))
    assert "the source of model.py differs" in group.refusal(1)


@pytest.mark.parametrize(
    ("source", "keys", "words"),
    [
        ("def bild(): pass", {}, "no function 'build'; did you mean 'bild'"),
        ("def build(:", {}, "importing model.py failed: SyntaxError"),
        ("def build(): return 1 / 0", {}, "model.py:build failed at model.py, line 3: ZeroDivisionError"),
        ("def build(): return 3", {}, "must return a torch.nn.Module, not int"),
        ("def build(): return nn.Linear(6, 3)", {}, "a trial step failed: RuntimeError: mat1 and mat2"),
        ("def build(): return nn.Linear(7, 3).double()", {}, "weight is torch.float64"),
        ("def build(): return nn.LazyLinear(3)", {}, "lazy parameters"),
        ("raise SystemExit(0)", {}, r"importing model.py failed at model.py, line \d+: SystemExit"),
        (
            PLAIN + "\ndef rows(n=7): return [(torch.ones(n), 1)] * 9\ndef narrow(): return rows(2)",
            {"data": {"train": "model.py:rows", "test": "model.py:narrow"}},
            "the evaluation failed",
        ),
        ("build = nn.ReLU", {}, "no parameter that requires a gradient"),
        (PLAIN, {"loss": "mse"}, r"gives shape \(6, 3\), but the targets have \(6, 1\)"),
        (PLAIN + "\ndef loss(a, b): return a", {"loss": "model.py:loss"}, "must return one number"),
        (PLAIN + "\ndef data(): return iter([])", {"data": {"train": "model.py:data"}}, "map-style"),
        (PLAIN + "\ndef data(): return [1]", {"data": {"train": "model.py:data"}}, "must be a pair"),
        (PLAIN, {"data": {"train": "model.py:data", "scale": 2}}, "data.scale is for files"),
        (PLAIN, {"model": {"layers": [{"type": "relu"}]}}, "either model.layers or model.torch"),
        (PLAIN, {"model": {"torch": "model.py"}}, "must name a function"),
        (PLAIN, {"model": {"torch": "other.py:build"}}, "other.py: there is no such file"),
        (PLAIN.replace("Tanh()", "BatchNorm1d(16)"), {"batch": 43}, "step 3, with 1 examples, failed"),
        (
            "own = torch.Generator()\n"
            "class build(nn.Linear):\n"
            "    def __init__(self): super().__init__(7, 3)\n"
            "    def forward(self, x): return super().forward(x * torch.rand(7, generator=own))",
            {},
            "other gradients the second time",
        ),
    ],
)
def test_a_model_that_cannot_work_is_refused_with_the_cause(tmp_path, source, keys, words):
    with pytest.raises(BadValue, match=words):
        load_program(torch_job(tmp_path, source, **keys), "cpu")


def test_predicting_with_edited_source_warns(tmp_path, caplog):
    from mesh.views.pytorch.job.saved import SavedModule

    program = load_program(torch_job(tmp_path), "cpu")
    card, weights = program.serving.card, program.serving.weights()
    for source in (PLAIN, PLAIN.replace("Tanh", "Sigmoid")):
        torch_job(tmp_path, source)
        saved = SavedModule(card.model, card.features, weights, "cpu", Origin(tmp_path, program.fingerprint))
        assert saved.predict(noise(1, 2, 7)).shape == (2, 3)
        assert ("model.py has changed" in caplog.text) == (source != PLAIN)


def test_each_reader_of_a_run_warns_once_of_each_edited_file(tmp_path, caplog):
    from safetensors.numpy import save_file

    from mesh.views.pytorch.job.saved import SavedModule

    def warnings(*readers):
        """The neighbour is imported afresh, as each command would."""
        del sys.modules["curves"]
        caplog.clear()
        for reader in readers:
            reader()
        return sorted(re.findall(r"the source of (\S+) has changed since", caplog.text))

    def evaluate():
        evaluate_model(tmp_path / "weights", card, StoredJob(job, tmp_path, stored), None, "cpu")

    def unpack():
        build_program(job, tmp_path, "cpu", 1, stored)

    def predict():
        SavedModule(card.model, card.features, weights, "cpu", Origin(tmp_path, stored))

    path = torch_job(tmp_path, f"from curves import Curve\n{PLAIN.replace('nn.Tanh', 'Curve')}")
    (tmp_path / "curves.py").write_text("from torch.nn import Tanh as Curve\n")
    job, program = read_job(path), load_program(path, "cpu")
    card, weights, stored = program.serving.card, program.serving.weights(), program.fingerprint
    save_file(weights, tmp_path / "weights")
    assert warnings(evaluate) == []
    with open(tmp_path / "model.py", "a") as file:
        file.write("\n# edited")
    assert warnings(evaluate) == ["model.py"]
    (tmp_path / "curves.py").write_text("from torch.nn import Sigmoid as Curve\n")
    # model.py has been named already, and the second load finds curves.py imported.
    assert warnings(unpack, predict) == ["curves.py"]


def test_a_buffer_that_moves_only_later_is_not_silently_lost(tmp_path):
    replica = train_alone(torch_job(tmp_path, PLAIN.replace("Tanh()", "BatchNorm1d(16).eval()")), 1)
    replica.program.source._loaded.user.module[1].running_mean += 1
    with pytest.raises(BadValue, match=r"1\.running_mean changed in training"):
        replica.snapshot()


EDITABLE = """
from pathlib import Path
from torch.utils.data import Subset, TensorDataset

def tensors(count):
    x, y = torch.arange(count * 7.0).view(count, 7) / count, torch.arange(count) % 2
    y[int(Path(__file__).with_name("edited").read_text())] = 2
    return TensorDataset(x, y)

class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.rand(7), y
"""


def edited_fingerprint(folder, expression, edited):
    job = torch_job(
        folder, f"{PLAIN}\n{EDITABLE}\ndef data(): return {expression}", data={"train": "model.py:data"}
    )
    (folder / "edited").write_text(str(edited))
    return load_program(job, "cpu").fingerprint


@pytest.mark.parametrize(
    "expression",
    [
        "tensors(50_000)",
        "Subset(Subset(tensors(50_000), range(40_000)), torch.arange(30_000).flip(0))",
        "Noisy(*tensors(1000).tensors)",
        "list(tensors(1000))",
    ],
)
def test_one_edited_label_is_noticed(tmp_path, caplog, expression):
    stored, same, edited = (edited_fingerprint(tmp_path, expression, place) for place in (1, 1, 2))
    assert stored == same and stored["data"] == edited["data"] and "are checked" not in caplog.text
    assert "the content of data.train differs" in difference_from_stored(edited, stored)


def test_a_file_is_fingerprinted_however_often_a_process_loads_it(tmp_path):
    from mesh.views.pytorch.code import Code

    def digests():
        code = Code(tmp_path)
        code.function("model.py:build")
        return list(code.digests())

    torch_job(tmp_path)
    assert [digests() for _ in range(10)] == [["model.py"]] * 10


def test_rows_outside_a_subset_do_not_count(tmp_path):
    one, other = (
        edited_fingerprint(tmp_path, "Subset(tensors(200), range(100, 200))", place) for place in (1, 2)
    )
    assert one == other


def test_edited_text_is_noticed():
    from mesh.views.pytorch.datasets import DataSet

    assert len({DataSet([({"text": word}, 0)], None, "data.train").content_digest() for word in "aba"}) == 2


@pytest.mark.parametrize(("width", "count", "checked"), [(1, 20_000, 16_384), (1 << 18, 1000, 127)])
def test_a_large_data_set_is_sampled_with_one_warning(caplog, width, count, checked):
    from mesh.views.pytorch.datasets import DataSet

    DataSet([(torch.zeros(width), 0)] * count, None, "data.train").content_digest()
    (warning,) = caplog.messages
    assert f"only {checked} of the {count} examples of data.train are checked" in warning


def test_a_stored_run_may_lack_only_the_later_keys():
    ours = {"seed": "1", EXAMPLES_KEY: "a"}
    assert not difference_from_stored(ours, {"seed": "1"}) and first_difference(ours, {"seed": "1"})
    assert "seed differs" in difference_from_stored(ours, {EXAMPLES_KEY: "a"})
    assert "data.train differs" in difference_from_stored({"seed": "1"}, ours)


def test_an_edited_data_set_is_refused_on_resuming_and_by_verify(tmp_path):
    edited_fingerprint(tmp_path, "tensors(1000)", 1)
    command = "run", tmp_path / "job.toml", "--peers", 1, "--out", tmp_path / "out", "--steps"
    mesh(*command, 2)
    (tmp_path / "edited").write_text("2")
    assert "the content of data.train differs" in mesh(*command, 4, fails=True)
    with pytest.raises(BadValue, match=r"the content of data\.train differs"):
        verify(tmp_path / "out", None, "cpu")


def test_tf32_is_left_to_pytorch_and_to_the_models_file(tmp_path, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    for line, is_on in (("", True), ("torch.backends.cudnn.allow_tf32 = False", False)):
        train_alone(torch_job(tmp_path / str(is_on), f"{line}\n{PLAIN}"), 1, device=device)
        assert torch.backends.cudnn.allow_tf32 == is_on and not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("variable", ["NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"])
def test_gpu_peers_compare_the_variables_that_override_tf32(monkeypatch, variable):
    from mesh.views.pytorch.runtime import Runtime

    monkeypatch.delenv(variable, raising=False)
    runtime = Runtime(torch.device("cpu"), 1)
    runtime.name, runtime.description = "cuda", "a GPU"
    stored = runtime.fingerprint
    monkeypatch.setenv(variable, "1")
    assert f"{variable}=1" in difference_from_stored(runtime.fingerprint, stored)
    earlier = {key: stored[key] for key in ("the PyTorch build", "the device kind", "--threads")}
    assert not difference_from_stored(stored, earlier)


def test_predict_takes_a_data_set_for_a_model_of_one_input(tmp_path):
    source = PLAIN + "\ndef data(): return [(torch.arange(7.0) * place, place % 3) for place in range(40)]"
    job = torch_job(tmp_path, source, data={"train": "model.py:data"})
    finish("run", job, "--peers", 1, "--steps", 2, "--out", "out", folder=tmp_path)
    np.save(tmp_path / "x.npy", np.outer(np.arange(40), np.arange(7)))
    said = [
        finish("predict", "out", inputs, folder=tmp_path).split() for inputs in ("model.py:data", "x.npy")
    ]
    assert said[0] == said[1] and len(said[0]) == 40


def test_predict_takes_several_inputs_and_gives_several_outputs(tmp_path):
    from safetensors.numpy import load_file

    source = """
    class build(nn.Bilinear):
        def __init__(self): super().__init__(2, 3, 4)
        def forward(self, left, right):
            logits = super().forward(left, right)
            return {"logits": logits, "sizes": left.norm(dim=1), "scale": self.bias.sum()}
    def data(): return [(torch.rand(2), torch.rand(3), place % 4) for place in range(40)]
    """
    job = torch_job(tmp_path, source, data={"train": "model.py:data"})
    finish("run", job, "--peers", 1, "--steps", 2, "--out", "out", folder=tmp_path)
    module = loaded(tmp_path / "model.py", load_file(tmp_path / "out/weights.safetensors"))
    left, right = noise(1, 70, 2), noise(2, 70, 3)
    expected = module(torch.tensor(left), torch.tensor(right))
    np.savez(tmp_path / "by_name.npz", right=right, left=left)
    np.savez(tmp_path / "by_place.npz", left, right)
    for inputs in ("by_name.npz", "by_place.npz"):
        finish("predict", "out", inputs, "--out", "outputs.npz", folder=tmp_path)
        outputs = np.load(tmp_path / "outputs.npz")
        assert outputs.files == ["logits", "sizes"]
        for name, value in outputs.items():
            np.testing.assert_allclose(value, expected[name].detach(), atol=1e-6)
    classes = finish("predict", "out", "by_name.npz", folder=tmp_path).split()
    assert classes == list(map(str, expected["logits"].argmax(1).tolist()))
    said = finish("export", "out", "--format", "pretrained", "--out", "model", folder=tmp_path, fails=True)
    assert "for models of Transformers and PEFT" in said and not (tmp_path / "model").exists()


ON_IMAGES = """
def build(): return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(60, 3))
def optimizer(module): return torch.optim.Adam(module.parameters(), 0.03)
"""


@pytest.mark.parametrize("optimizer", [{"lr": 0.03}, {"torch": "model.py:optimizer"}], ids=["ours", "theirs"])
def test_validation_augmentation_and_class_weights_through_a_resume(tmp_path, optimizer):
    data = {"train": "data.npz", "validation": 0.3, "augment": [{"type": "flip"}, {"type": "crop", "pad": 1}]}
    keys = {"data": data, "validation": {"every": 3, "patience": 2, "metric": "f1"}, "optimizer": optimizer}
    job = torch_job(
        tmp_path, ON_IMAGES, model={"class_weights": "balanced"}, x=noise(1, 130, 5, 7, 3), **keys
    )
    alone = train_alone(job, 0)
    while alone.step < alone.end:
        alone.run_alone(alone.end)
    (resumed := train_alone(job, 0)).load(train_alone(job, 4).snapshot())
    while resumed.step < resumed.end:
        resumed.begin()
        resumed.apply({})
    assert (
        resumed.snapshot().digest == alone.snapshot().digest and alone.step == alone.validator.best.step + 6
    )
    serving = alone.program.serving
    (tmp_path / "best.safetensors").write_bytes(alone.validator.best_file)
    stored = StoredJob(read_job(job), tmp_path, alone.program.fingerprint)
    figures = evaluate_model(tmp_path / "best.safetensors", serving.card, stored, None, "cpu")
    assert figures["f1"] == alone.validator.best.value == serving.evaluate()["best_validation_f1"]


def test_a_data_sets_share_validates_and_its_class_weights_are_the_whole_batchs(tmp_path):
    source = f"""{PLAIN}
def examples():
    x = torch.linspace(-1, 1, 280).reshape(7, 40).T.sin()
    return [(row, min(i % 7, 2)) for i, row in enumerate(x)]
"""
    data = {"train": "model.py:examples", "validation": 0.2}
    job = torch_job(tmp_path, source, model={"class_weights": "balanced"}, data=data, batch=32)
    module = loaded(tmp_path / "model.py", train_alone(job, 0).program.serving.weights())
    x, y = torch.utils.data.default_collate(runpy.run_path(tmp_path / "model.py")["examples"]())
    kept, held = split(np.zeros(40), 0.2)
    replica = train_alone(job, 1)
    expected = torch.nn.functional.cross_entropy(module(x[kept]), y[kept], 1 / y[kept].bincount())
    assert replica.losses(1) == pytest.approx([expected.item()], rel=1e-5)
    module = loaded(tmp_path / "model.py", replica.program.serving.weights())
    expected = torch.nn.functional.cross_entropy(module(x[held]), y[held])
    assert replica.validator.best.loss == pytest.approx(expected.item(), rel=1e-5)
