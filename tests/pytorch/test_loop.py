"""`join` gives plain PyTorch's whole-batch result, keeps the state, and refuses what it cannot do."""

import collections
import copy
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.optim import SGD, lr_scheduler

from mesh.errors import BadValue, MeshError
from mesh.torch import join, model_loss
from mesh.views.pytorch.loop import codec, gather
from tests.pytorch.plain import assert_alike, joined, oracle

X = torch.linspace(-2, 2, 64).view(16, 4).sin()
Y = torch.arange(16) % 3
PAIRS = torch.utils.data.TensorDataset(X, Y)


def classify(model):
    return lambda batch: functional.cross_entropy(model(batch[0]), batch[1])


def pad(rows):
    return tuple(
        pad_sequence(part, batch_first=True, padding_value=value)
        for part, value in zip(zip(*rows, strict=True), (0, -100), strict=True)
    )


@pytest.mark.parametrize("seed", range(12))
def test_lengths_padding_class_weights_and_shards_give_the_whole_batchs_result(seed, device):
    rng = random.Random(seed)
    lengths = [rng.choice((1, 2, 9)) for _ in range(rng.randint(1, 20))]
    rows = [(torch.randn(length, 4), torch.randint(3, (length,))) for length in lengths]
    for _, labels in rows[1:]:
        labels[: rng.choice((0, 0, 1, 9))] = -100
    weight = torch.tensor([rng.choice((0.1, 1, 20)) for _ in range(3)], dtype=torch.float32)
    model, (x, y) = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)), pad(rows)
    expected, twin = oracle(model, lambda m: functional.cross_entropy(m(x.double()).mT, y, weight.double()))
    model, weight = model.to(device), weight.to(device)

    def loss(batch):
        logits, labels = model(batch[0]).flatten(0, 1), batch[1].flatten()
        count = weight[labels[labels >= 0]].sum()
        # A mean times its count is NaN for a shard of nothing but padding.
        total = functional.cross_entropy(logits, labels, weight) * count
        return (
            total,
            count,
            {"labels": (labels >= 0).sum(), **{f"has {label}": 1 for label in labels.tolist()}},
        )

    def after(step):
        assert step.metrics["labels"] == (y >= 0).sum() and step.metrics.keys() >= {
            f"has {n}" for n in y[y >= 0].tolist()
        }
        assert step.count == pytest.approx(weight.cpu()[y[y >= 0]].sum().item())

    losses = joined(
        model, SGD(model.parameters(), 0.1), rows, loss, after, shards=rng.randint(1, 24), collate=pad
    )
    assert losses == pytest.approx(expected, rel=1e-5)
    assert_alike(model, twin)


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("kind", ["CausalLM", "MaskedLM", "SequenceClassification", "Seq2SeqLM"])
def test_model_loss_counts_labels_as_the_model_does(kind):
    import transformers as hf

    config = {
        "CausalLM": hf.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2),
        "Seq2SeqLM": hf.T5Config(
            vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0
        ),
    }.get(kind) or hf.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    model = getattr(hf, f"AutoModelFor{kind}").from_config(config).eval()
    ids = [torch.randint(1, 9, (2 + index % 5,)) for index in range(10)]

    def collate(rows):
        x, y = pad([(row, row.where(torch.arange(len(row)) >= len(row) // 3, -100)) for row in rows])
        return {"input_ids": x, "attention_mask": x > 0, "labels": x[:, 0] % 2 if "Class" in kind else y}

    expected, twin = oracle(model, lambda twin: twin(**collate(ids)).loss)
    assert joined(
        model, SGD(model.parameters(), 0.1), ids, model_loss(model), collate=collate
    ) == pytest.approx(expected, rel=1e-5)
    assert_alike(model, twin, 2e-5)


def test_unused_sparse_and_other_parameters_have_pytorchs_gradients():
    model = nn.ModuleDict(
        {"table": nn.Embedding(9, 2, sparse=True), "unused": nn.Linear(1, 1), "other": nn.Linear(2, 1)}
    )
    for step in join(model, None, torch.tensor([1, 1, 4, 7]), batch=4, steps=1):
        assert step.backward(lambda ids: model["other"](model["table"](ids)).mean()) is not None
        assert model["unused"].weight.grad is None and model["table"].weight.grad.indices().tolist() == [
            [1, 4, 7]
        ]
        before = model["other"].weight.grad.clone()
        step.backward(lambda ids: 2 * model["other"](model["table"](ids)).mean(), model["table"])
        assert torch.equal(model["other"].weight.grad, before)
        torch.testing.assert_close(
            model["table"].weight.grad.to_dense()[1], model["other"].weight[0].detach()
        )


def test_a_closure_may_call_backward_many_times():
    model, line = nn.Linear(4, 3), {"max_iter": 5, "line_search_fn": "strong_wolfe"}
    twin, optimizer = copy.deepcopy(model), torch.optim.LBFGS(model.parameters(), **line)
    for step in join(model, optimizer, PAIRS, batch=16, steps=1):
        optimizer.step(lambda step=step: step.backward(classify(model)))
    plain = torch.optim.LBFGS(twin.parameters(), **line)
    plain.step(lambda: (plain.zero_grad(), (value := classify(twin)((X, Y))).backward(), value)[-1])
    assert_alike(model, twin, 1e-3)


def test_a_scaler_skips_a_step_that_overflows_and_without_one_the_run_halts(device):
    model = nn.Linear(4, 3).to(device)
    optimizer, scaler = SGD(model.parameters(), 0.1), torch.amp.GradScaler(device, init_scale=2.0**19)
    loss, first = (
        torch.autocast(device, torch.float16)(lambda batch: scaler.scale(classify(model)(batch))),
        model.bias.clone(),
    )
    with pytest.raises(MeshError, match="diverged at step 0"):
        joined(model, optimizer, PAIRS, loss)
    assert torch.equal(model.bias, first)
    for step in join(model, optimizer, PAIRS, batch=16, steps=8, state={"scaler": scaler}, nonfinite="pass"):
        plain = functional.cross_entropy(model(X.to(device)), Y.to(device)).item()
        assert step.backward(loss) == pytest.approx(plain, rel=0.01)
        scaler.step(optimizer)
        scaler.update()
    assert (
        2**16 <= scaler.get_scale() < 2**19
        and model.bias.isfinite().all()
        and not torch.equal(model.bias, first)
    )


class Watcher(nn.Linear):
    """A running mean that starts to move late, and a counter too large for float32."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("calls", torch.tensor(2**40))
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("mask", torch.tensor([-torch.inf, 0.1]))

    def forward(self, x):
        self.calls = self.calls + 1
        if self.calls > 2**40 + 1:
            self.mean.lerp_(x.mean(0).to(self.mean), 0.5)
        return super().forward(x)


def test_buffers_are_kept_as_one_batch_would_leave_them():
    model = nn.Sequential(Watcher(), nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)))
    _, twin = oracle(model, lambda twin: classify(twin)((X.double(), Y)))
    joined(model, SGD(model.parameters(), 0.1), PAIRS, classify(model), shards=3)
    assert_alike(model, twin, 1e-5)
    assert model[0].calls == 2**40 + 3 and model[0].mean.abs().min() > 0


OPTIMIZERS = {
    "adam": lambda p: [
        o := torch.optim.AdamW(p, amsgrad=True),
        lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
    ],
    "stairs": lambda p: [o := torch.optim.Adagrad(p), lr_scheduler.MultiStepLR(o, [2, 5])],
    "chain": lambda p: [
        o := torch.optim.Adafactor(p),
        lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 4)], [4]),
    ],
    "averaged": lambda p: [
        o := torch.optim.ASGD(p),
        lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, cycle_momentum=False),
    ],
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resume_gives_the_same_bytes_and_the_same_objects(tmp_path, kind, device):
    def train(out, steps):
        # Its initial weights are its own, and a resume replaces them with the recorded ones.
        torch.manual_seed(0 if not out.exists() else steps)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3)).to(device)
        (optimizer, schedule), state = OPTIMIZERS[kind](model.parameters()), {"seen": collections.Counter()}
        state |= {
            "schedule": schedule,
            "shadow": (shadow := [p.detach().clone() for p in model.parameters()]),
        }

        def after(step):
            schedule.step()
            state["seen"][step.epoch] += random.random() + np.random.rand() + torch.rand(1).item()
            torch._foreach_lerp_(shadow, [p.detach() for p in model.parameters()], 0.1)
            model[1].train(step.number % 2 == 0) if step.number < 2 else None

        joined(model, optimizer, PAIRS, classify(model), after, batch=6, steps=steps, state=state, out=out)
        return (
            (out / "weights.safetensors").read_bytes(),
            state["seen"],
            [tensor.tolist() for tensor in shadow],
        )

    assert train(tmp_path / "cut", 3) != train(tmp_path / "cut", 8) == train(tmp_path / "whole", 8)
    with pytest.raises(BadValue, match="already at step 8"):
        train(tmp_path / "cut", 5)


@pytest.mark.parametrize("how", ["break", "return", "stop", "wrapped"])
def test_a_run_that_its_loop_ended_stays_ended_and_one_that_failed_does_not(tmp_path, how):
    def train(fails):
        torch.manual_seed(0)
        model, seen = nn.Linear(4, 3), []
        loop = join(model, optimizer := SGD(model.parameters(), 0.1), PAIRS, batch=8, epochs=5, out=tmp_path)
        assert len(loop) == 10
        for _, step in enumerate((each for each in loop) if how == "wrapped" else loop):
            step.backward(classify(model))
            optimizer.step()
            seen.append(step.number)
            if step.number == 3:
                assert not fails
                if how == "return":
                    return seen
                if how != "stop":
                    break
                step.stop()
        return seen

    with pytest.raises(AssertionError):
        train(True)
    assert not (tmp_path / "weights.safetensors").exists()
    assert train(False) == [0, 1, 2, 3] and (weights := (tmp_path / "weights.safetensors").read_bytes())
    assert train(False) == [] and (tmp_path / "weights.safetensors").read_bytes() == weights


def test_frozen_weights_cost_nothing_in_checkpoints_and_are_in_every_file(tmp_path):
    model = nn.Sequential(
        nn.Linear(4, 50_000).requires_grad_(False), nn.AdaptiveAvgPool1d(4), nn.Linear(4, 3)
    ).bfloat16()
    model[1], first = (
        nn.Sequential(nn.Unflatten(1, (4, -1)), nn.AvgPool1d(12_500), nn.Flatten()),
        model[2].bias.clone(),
    )
    optimizer = SGD(model[2].parameters(), 0.1)

    def loss(batch):
        return functional.cross_entropy(model(batch[0].bfloat16()).float(), batch[1])

    for step in join(torch.compile(model), optimizer, PAIRS, batch=16, steps=2, out=tmp_path):
        if step.number == 0:
            step.keep("first")
        step.backward(loss)
        optimizer.step()
    assert (
        max(
            path.stat().st_size for path in tmp_path.glob("state/*/*/*") if path.suffix in (".ckpt", ".state")
        )
        < 4000
    )
    last, kept = (load_file(tmp_path / f"{name}.safetensors") for name in ("weights", "first"))
    assert all(
        last[name].dtype == t.dtype and torch.equal(last[name], t) for name, t in model.state_dict().items()
    )
    assert torch.equal(kept["2.bias"], first) and kept.keys() == last.keys()


def test_map_gives_every_result_in_order_even_in_several_rounds(monkeypatch):
    monkeypatch.setattr(gather, "MOST_FLOATS", 50)
    model = nn.Linear(4, 3)
    for step in join(model, None, PAIRS, batch=16, shards=3, steps=1):
        results = step.map(lambda batch: {"x": batch[0], "y": batch[1].tolist()}, PAIRS, batch=3)
    assert torch.equal(torch.cat([r["x"] for r in results]), X) and [r["y"] for r in results][-2:] == [
        [0, 1, 2],
        [0],
    ]


def test_the_codec_keeps_types_and_bits():
    tensors = [
        torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.tensor(True),
        torch.zeros(0, 3).bfloat16(),
    ]
    plain = [
        2**100,
        -0.0,
        (1, [None, b"\0"]),
        {3: {"a", "b"}},
        collections.deque([1], 2),
        collections.Counter("aab"),
        np.float32(0.1),
    ]
    back = codec.decode(
        b"".join(codec.encode([tensors, plain, np.arange(6).reshape(2, 3).T], "it")), torch.device("cpu")
    )
    assert (
        repr(back[1][:3]) == repr(plain[:3])
        and back[1] == plain
        and list(map(type, back[1])) == list(map(type, plain))
    )
    assert all(
        torch.equal(a, b) and (a.dtype, a.stride()) == (b.dtype, b.stride())
        for a, b in zip(back[0], tensors, strict=True)
    )
    assert back[2].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_the_process_is_left_as_it_was_found():
    def settings():
        return (
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
            torch._dynamo.config.automatic_dynamic_shapes,
        )

    model, before = nn.Linear(4, 3), settings()
    for _ in join(model, None, steps=1, threads=3):
        assert settings() == (3, True, False)
    assert settings() == before


def test_each_shape_is_compiled_apart_however_many_there_are():
    shapes, model = [], nn.Linear(1, 1)
    compiled = torch.compile(
        model, backend=lambda graph, inputs: shapes.append(inputs[-1].shape) or graph.forward
    )
    for step in join(compiled, None, shards=1, steps=10):
        step.backward(lambda _, rows=step.number + 2: compiled(torch.ones(rows, 1)).mean())
    assert [tuple(shape) for shape in shapes] == [(rows, 1) for rows in range(2, 12)]


@pytest.mark.parametrize("marks", [False, True])
def test_dynamic_shapes_are_refused(marks):
    model = nn.Linear(4, 3)
    compiled = torch.compile(lambda x: model(x), backend="eager", dynamic=None if marks else True)

    def loss(batch):
        if marks:
            torch._dynamo.mark_dynamic(batch[0], 0)
        return compiled(batch[0]).mean()

    torch.compiler.reset()
    with pytest.raises(Exception, match="compiled for dynamic shapes"):
        joined(model, SGD(model.parameters(), 0.1), PAIRS, loss)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(PAIRS)

    def __len__(self):
        return 9


class Forgetful:
    count = 0

    def state_dict(self):
        self.count += 1
        return {"count": self.count}

    def load_state_dict(self, _):
        pass


def padded(batch):
    return torch.where(batch[0][:, 0] > 0, batch[1], -100)


REFUSALS = {
    "1 is a SyncBatchNorm": lambda c: c.model.append(nn.SyncBatchNorm(3)),
    "is a DataParallel": lambda c: c.model.append(nn.DataParallel(nn.ReLU())),
    "lazy parameters": lambda c: c.model.append(nn.LazyLinear(3)),
    "is torch.float64": lambda c: (
        setattr(c, "loss", lambda b: c.model(b[0].double()).mean()) or c.model.double()
    ),
    "not a stream: after a crash": lambda c: setattr(c, "dataset", Stream()),
    "is a DataLoader": lambda c: setattr(c, "dataset", torch.utils.data.DataLoader(PAIRS)),
    "a StepLR drives the optimiser": lambda c: setattr(c, "held", lr_scheduler.StepLR(c.optimizer, 1)),
    r"\['thing'\] is a object, which cannot be stored": lambda c: c.settings.update(
        state={"thing": object()}
    ),
    "does not undo its state_dict": lambda c: c.settings.update(state={"it": Forgetful()}),
    "shards must be at least 1": lambda c: c.settings.update(shards=0),
    "`steps` or `epochs`": lambda c: c.settings.update(epochs=2),
    "drop_last leaves nothing": lambda c: c.settings.update(batch=17, drop_last=True),
    "16 indices for epoch 0, and 15 for epoch 1": lambda c: c.settings.update(
        sampler=lambda e, _: range(16 - e)
    ),
    "index outside": lambda c: c.settings.update(sampler=lambda *_: [16]),
    "other indices the second time": lambda c: c.settings.update(
        sampler=lambda *_, r=random.Random(1): r.sample(range(16), 9)
    ),
    "does not add up.*return .sum, count": lambda c: setattr(
        c, "loss", lambda b: c.model(b[0]).square().sum()
    ),
    "does not add up.*shards = 1": lambda c: setattr(
        c, "loss", lambda b: c.model(b[0]).square().mean().sqrt()
    ),
    "does not add up over": lambda c: setattr(
        c, "loss", lambda b: (c.model(b[0]) + torch.randn(3)).square().sum()
    ),
    "does not add up over shards": lambda c: setattr(
        c, "loss", lambda b: functional.cross_entropy(c.model(b[0]), padded(b))
    ),
    "a mean with class weights": lambda c: setattr(
        c, "loss", lambda b: nn.CrossEntropyLoss(torch.ones(3))(c.model(b[0]), b[1])
    ),
    "must return one number": lambda c: setattr(c, "loss", lambda b: c.model(b[0])),
    "and not a loss": lambda c: setattr(c, "loss", torch.zeros(())),
    "writes to the parameter 0.bias": lambda c: c.model.register_forward_pre_hook(
        lambda m, _: [m[0].bias.data.add_(1), None][1]
    ),
    "this SGD was not given to join": lambda c: setattr(
        c, "after", lambda _: SGD(c.model.parameters()).step()
    ),
    "0.bias has changed, but has never required": lambda c: setattr(
        c, "after", lambda _, b=c.model[0].bias.requires_grad_(False): b.data.add_(1)
    ),
    "changes 1.running_mean.*eval": lambda c: setattr(
        c, "after", lambda s, m=c.model.append(nn.BatchNorm1d(3)): s.map(lambda b: m(b[0]), PAIRS)
    ),
    "cannot be kept as '../x'": lambda c: setattr(c, "after", lambda step: step.keep("../x")),
    "at most 16 sets": lambda c: setattr(c, "after", lambda step: [step.keep(f"n{n}") for n in range(17)]),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_be_done_rightly_is_refused_by_name(words):
    case = type("Case", (), {})()
    case.model = nn.Sequential(nn.Linear(4, 3))
    case.optimizer, case.dataset, case.loss = SGD(case.model.parameters(), 0.1), PAIRS, classify(case.model)
    case.after, case.settings = lambda step: None, {"batch": 16, "steps": 2}
    REFUSALS[words](case)
    with pytest.raises(BadValue, match=words):
        for step in join(case.model, case.optimizer, case.dataset, **case.settings):
            step.backward(case.loss)
            case.after(step)


class Centred(nn.Linear):
    def __init__(self, is_cache):
        super().__init__(4, 3)
        self.centre, self.is_cache = None, is_cache

    def forward(self, x):
        if self.centre is None:
            self.centre = torch.ones(4) if self.is_cache else x.mean(0)
        return super().forward(x - self.centre)


def test_a_cache_is_allowed_and_an_attribute_from_the_first_batch_is_not():
    cached, centred = Centred(True), Centred(False)
    assert joined(cached, SGD(cached.parameters(), 0.1), PAIRS, classify(cached))
    with pytest.raises(BadValue, match="centre is set by the first batch"):
        joined(centred, SGD(centred.parameters(), 0.1), PAIRS, classify(centred))


def test_a_loss_is_tried_whenever_it_first_comes_and_may_not_write_to_the_state():
    model, state = nn.Linear(4, 3), {"seen": 0}
    with pytest.raises(BadValue, match="does not add up"):
        for step in join(model, None, PAIRS, batch=16, steps=3):
            step.backward(classify(model) if step.number < 2 else lambda b: model(b[0]).square().sum())
    with pytest.raises(BadValue, match="labels that are not padding"):
        for step in join(model, None, steps=1):
            step.backward(lambda _: functional.cross_entropy(model(X), padded((X, Y))))
    with pytest.raises(BadValue, match=r"the loss changes state\['seen'\]"):
        for step in join(model, None, PAIRS, batch=16, steps=1, state=state):
            step.backward(lambda batch: state.update(seen=state["seen"] + 1) or classify(model)(batch))


def test_a_data_set_that_the_loop_changes_is_refused_with_workers():
    class Shifted(list):
        shift = 0

        def __getitem__(self, index):
            return X[index] + self.shift, Y[index]

    model, rows = nn.Linear(4, 3), Shifted(range(16))
    with pytest.raises(BadValue, match="a worker's batch differs"):
        for step in join(model, None, rows, batch=4, epochs=2, workers=1):
            rows.shift = step.epoch
            step.backward(classify(model))


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.inner = SGD(self.param_groups, momentum=0.9)

    def step(self):
        self.inner.step()


def test_a_resume_keeps_containers_a_samplers_epoch_an_inner_optimiser_and_a_loose_tensor(tmp_path):
    def train(out, steps):
        torch.manual_seed(0)
        model, norm = nn.Linear(4, 3), nn.BatchNorm1d(3)
        model = nn.Sequential(collections.OrderedDict(first=model, norm=norm, again=nn.Sequential(norm)))
        recent, seen, hardness = collections.deque(maxlen=3), set(), np.ones(16)
        heat, optimizer = torch.ones((), requires_grad=True), Wrapper(model.parameters())

        def sampler(_epoch, generator):
            return torch.multinomial(torch.tensor(hardness), 16, True, generator=generator)

        state = {"all": [recent, seen, hardness, heat]}
        for step in join(
            model, optimizer, PAIRS, batch=8, shards=2, steps=steps, sampler=sampler, state=state, out=out
        ):
            recent.append(step.backward(lambda b: functional.cross_entropy(model(b[0]) * heat, b[1])))
            optimizer.step()
            heat.data -= 0.1 * heat.grad
            seen.add(step.number)
            hardness[step.number] += 9
            if step.number == 1:
                step.keep("early")
        kept = load_file(out / "early.safetensors")
        assert kept["norm.num_batches_tracked"] == kept["again.0.num_batches_tracked"] == 4
        return (out / "weights.safetensors").read_bytes(), list(recent), seen, hardness.tolist(), heat.item()

    assert train(tmp_path / "cut", 5) != train(tmp_path / "cut", 8) == train(tmp_path / "whole", 8)


def test_random_tensors_outside_the_state_are_compared(tmp_path):
    def train(seed):
        model = nn.Linear(4, 3)
        model.register_buffer(
            "features", torch.randn(4, generator=torch.Generator().manual_seed(seed)), persistent=False
        )
        joined(model, SGD(model.parameters(), 0.1), PAIRS, classify(model), out=tmp_path)

    train(1)
    with pytest.raises(MeshError, match="the tensors outside state_dict differs"):
        train(2)


def test_a_sparse_optimiser_sees_the_rows_whose_gradient_is_zero():
    table = nn.Embedding(9, 2, sparse=True)
    for step in join(table, None, torch.tensor([1, 4, 7, 7]), batch=4, steps=1):
        step.backward(lambda ids: (-table(ids).sum(1) * (ids != 4)).mean())
        assert table.weight.grad.indices().tolist() == [[1, 4, 7]]


@pytest.mark.parametrize("fused", [False, True])
def test_gradients_that_are_not_finite_change_no_weight(device, fused):
    model = nn.Linear(4, 3).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with pytest.raises(MeshError, match="diverged at step 2"):
        for step in join(model, optimizer, PAIRS, batch=16, steps=5):
            if step.number == 2:
                before = model.weight.clone()
                model.bias.register_hook(lambda gradient: gradient * torch.inf)
            step.backward(classify(model))
            optimizer.step()
    assert torch.equal(model.weight, before)


@pytest.mark.gpu
def test_compiled_masked_attention_is_pytorchs_within_rounding():
    model = nn.Linear(64, 192).cuda()
    x, lengths = torch.randn(4, 200, 64).cuda(), torch.tensor([200, 3, 150, 77]).cuda()
    places = torch.arange(200).cuda()
    mask = ((places[:, None] >= places) & (places < lengths[:, None, None]))[:, None]

    def loss(model, x):
        q, k, v = model(x).view(4, 200, 3, 2, 32).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v, mask).float().square().mean()

    twin, graphs = copy.deepcopy(model).double(), []
    loss(twin, x.double()).backward()
    compiled = torch.compile(
        loss,
        backend=lambda g, inputs: (
            graphs.append(g.code) or torch._dynamo.lookup_backend("inductor")(g, inputs)
        ),
    )
    for step in join(model, None, shards=1, steps=1):
        step.backward(torch.autocast("cuda", torch.bfloat16)(lambda _: compiled(model, x)))
        assert (model.weight.grad - twin.weight.grad).norm() < 0.02 * twin.weight.grad.norm()
    assert len(graphs) == 1 and "flex_attention" in graphs[0]


def test_the_check_may_be_skipped_and_a_caught_exception_still_ends_the_loop():
    model = nn.Linear(4, 3)
    optimizer = SGD(model.parameters(), 0.1)
    assert (
        len(joined(model, optimizer, PAIRS, lambda b: model(b[0]).square().mean().sqrt(), check=False)) == 3
    )
    with pytest.raises(MeshError, match="went on after an exception in step 0"):
        for step in join(model, optimizer, PAIRS, batch=16, steps=2):
            with pytest.raises(ZeroDivisionError):
                step.backward(lambda _: 1 / 0)


@pytest.mark.parametrize("call", ["keep", "stop", "map"])
def test_a_call_for_every_peer_is_refused_under_the_leaders_branch(call):
    def act():
        getattr(step, call)(*{"keep": ["best"], "stop": [], "map": [len, PAIRS]}[call])

    model = nn.Linear(4, 3)
    for step in join(model, SGD(model.parameters(), 0.1), PAIRS, batch=16, steps=1):
        if step.leader and step.number == 0:
            with pytest.raises(BadValue, match=rf"test_loop.py, line \d+: every peer must call step.{call}"):
                act()
        act()
