"""A job's shards give what plain PyTorch gives for the whole batch in float64, or the job is refused."""

import runpy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from mesh.errors import BadValue
from mesh.views.programs import load_program
from tests.pytorch.plain import assert_alike, oracle
from tests.pytorch.torch_jobs import loaded, torch_job
from tests.support.jobs import noise, train_alone

STEPS, COUNT = 4, 18
#: What a case does not define for itself. `whole` is the oracle's loss.
USUAL = f"""
from torch.nn import functional as F
from torch.utils.data import TensorDataset
torch.manual_seed(5)
x, y = torch.randn({COUNT}, 6), torch.randint(4, ({COUNT},))
def build(): return nn.Linear(6, 4)
def data(): return TensorDataset(x, y)
def whole(model): return F.cross_entropy(model(x.double() if x.is_floating_point() else x), y)
"""
BERT = """
from transformers import DistilBertConfig, DistilBertForSequenceClassification
x = torch.randint(20, (len(y), 7))
def build():
    calm = dict(dropout=0, attention_dropout=0, seq_classif_dropout=0)
    sizes = dict(vocab_size=20, dim=8, hidden_dim=8, n_heads=2, n_layers=1, num_labels=4)
    return DistilBertForSequenceClassification(DistilBertConfig(**calm, **sizes))
def whole(model): return model(x, labels=y).loss
"""
DICTS = "def data(): return [{'input_ids': row, 'labels': label} for row, label in zip(x, y)]\n"
WEIGHTS = "weights = torch.tensor([9.0, 1.0, 1.0, 0.25])\n"
TIED = """
x, y = torch.randint(4, (2, len(y)))
def build():
    model = nn.Sequential(nn.Embedding(4, 5), nn.Linear(5, 4))
    model[1].weight = model[0].weight
    return model
"""
OWN_LOSS, HUGGING_FACE = {"loss": "model.py:loss"}, pytest.mark.needs("transformers")

TRAINS = {
    "padded labels": (
        """
x, y = torch.randn(len(y), 9, 6), torch.randint(4, (len(y), 9))
y[torch.arange(9) > torch.arange(len(y))[:, None] ** 2 % 9] = -100
def whole(model): return F.cross_entropy(model(x.double()).mT, y)
""",
        {},
    ),
    "shards of nothing but padding": ("y[2:] = -100", {}),
    "class weights as a sum and a count": (
        WEIGHTS
        + """
def loss(logits, y):
    return F.cross_entropy(logits, y, weights.to(logits), reduction="sum"), weights[y.cpu()].sum()
def whole(model): return F.cross_entropy(model(x.double()), y, weights.double())
""",
        OWN_LOSS,
    ),
    "examples against each other in one shard": (
        """
def loss(outputs, _): return (outputs @ outputs.T).logsumexp(1).mean()
def whole(model): return loss(model(x.double()), y)
""",
        OWN_LOSS | {"shards": 1},
    ),
    "one-hot rows": ("def data(): return TensorDataset(x, F.one_hot(y))", {}),
    "probabilities as targets": ("y = torch.rand(len(y), 4).double().softmax(1)", {}),
    "classes along axis 1": (
        "x, y = torch.randn(len(y), 6, 3), torch.randint(4, (len(y), 3))\n"
        "def build(): return nn.Conv1d(6, 4, 1)",
        {},
    ),
    "a spectral norm with one output": (
        """
y = torch.randn(len(y), 1)
def build(): return nn.utils.parametrizations.spectral_norm(nn.Linear(6, 1))
def whole(model): return F.l1_loss(model(x.double()), y.double())
""",
        {"loss": "mae"},
    ),
    "a frozen batch norm": (
        """
x = 3 * x + 2
def build(): return nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 4))
def whole(model): return F.cross_entropy(model[1](model[0].eval()(x.double()).detach()), y)
""",
        {"model": {"freeze": ["0"]}},
    ),
    "ragged examples and a collate function": (
        """
rows = [torch.randint(1, 8, (1 + place % 6,)) for place in range(len(y))]
def build(): return nn.EmbeddingBag(8, 4, padding_idx=0)
def data(): return list(zip(rows, y))
def pad(pairs):
    return nn.utils.rnn.pad_sequence([p[0] for p in pairs], True), torch.stack([p[1] for p in pairs])
x = pad(data())[0]
""",
        {"data": {"train": "model.py:data", "collate": "model.py:pad"}},
    ),
    "a tuple of outputs": (
        """
class build(nn.Linear):
    def __init__(self): super().__init__(6, 4)
    def forward(self, x): return super().forward(x), x.square()
def whole(model): return F.cross_entropy(model(x.double())[0], y)
""",
        {},
    ),
    "an output that is a derivative": (
        """
y = x.sin()
class Slope(nn.Sequential):
    def forward(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0]
def build(): return Slope(nn.Linear(6, 5), nn.Softplus())
def whole(model): return F.mse_loss(model(x.double()), y.double())
""",
        {"loss": "mse", "data": {"train": "model.py:data", "test": "model.py:data"}},
    ),
    "tied weights": (TIED, {}),
    "a ModelOutput and a built-in loss": (BERT, {}),
    "dicts and the model's loss": (BERT + DICTS, {"loss": "model"}),
    "dicts and a loss that reads the ModelOutput": (
        BERT + DICTS + "def loss(outputs, _): return outputs.loss",
        OWN_LOSS,
    ),
}

REFUSED = {
    "mean with class weights": (WEIGHTS + "def loss(a, b): return F.cross_entropy(a, b, weights)", OWN_LOSS),
    "does not add up over shards.*shards = 1": (
        "def loss(outputs, _): return (outputs @ outputs.T).logsumexp(1).mean()",
        OWN_LOSS,
    ),
    "writes to the parameter bias": (
        """
class build(nn.Linear):
    def __init__(self):
        super().__init__(6, 4)
        self.register_buffer("is_set", torch.zeros(()))
    def forward(self, x):
        if not self.is_set:
            self.bias.data -= super().forward(x).mean(0).detach()
            self.is_set += 1
        return super().forward(x)
""",
        {},
    ),
    "writes to (seen|recent), and the mean": (
        """
class build(nn.Linear):
    def __init__(self):
        super().__init__(6, 4)
        self.register_buffer("recent", torch.zeros(40, 6))
        self.register_buffer("seen", torch.tensor(0))
    def forward(self, x):
        if self.training:
            self.recent, self.seen = torch.cat([x, self.recent])[:40], self.seen + len(x)
        return super().forward(x)
""",
        {},
    ),
    "passes changes with each forward pass": (
        """
class build(nn.Linear):
    def __init__(self):
        super().__init__(6, 4)
        self.passes = 0
    def forward(self, x):
        self.passes += 1
        return super().forward(x) / (1 + self.passes // 100)
""",
        {},
    ),
    "share their memory": (
        TIED.replace("weight = model[0].weight", "weight.data = model[0].weight.data"),
        {},
    ),
    "so the classes could be along axis 1": (
        "x, y = torch.randn(len(y), 6, 4), torch.randint(4, (len(y), 4))\n"
        "def build(): return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Conv1d(6, 4, 1))",
        {},
    ),
    "along axis 1 or along the last axis": (
        "x, y = torch.randn(len(y), 6, 4), torch.randint(4, (len(y), 4))\n"
        "def build(): return nn.Conv1d(6, 4, 1)",
        {},
    ),
    "example 700 of data.train has the label 4": (
        "x, y = torch.randn(900, 6), torch.arange(900) % 4\ny[700] = 4",
        {},
    ),
    r"example 9 of data.test has shapes \[\(7,\)": (
        "def odd(): return [(torch.ones(6 + (place == 9)), 0) for place in range(12)]",
        {"data": {"train": "model.py:data", "test": "model.py:odd"}},
    ),
    "drop_last = true leaves out": (
        "def build(): return nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))",
        {"batch": COUNT - 1},
    ),
    "SyncBatchNorm": ("def build(): return nn.Sequential(nn.Linear(6, 4), nn.SyncBatchNorm(4))", {}),
    "not a stream: after a crash": (
        "class data(torch.utils.data.IterableDataset):\n    def __iter__(self): return zip(x, y)",
        {},
    ),
}


def job_of(folder, source="", **keys):
    usual = {"batch": COUNT, "data": {"train": "model.py:data"}, "optimizer": {"type": "sgd", "lr": 0.1}}
    return torch_job(folder, USUAL + source, **usual | keys)


def trained(job, steps, device="cpu"):
    replica = train_alone(job, steps, device=device)
    return replica, loaded(job.with_name("model.py"), replica.program.serving.weights())


def assert_follows(job, device="cpu", tolerance=2e-6, **options):
    whole = runpy.run_path(job.with_name("model.py"))["whole"]
    losses, twin = oracle(trained(job, 0, device)[1], whole, STEPS, **options)
    replica, module = trained(job, STEPS, device)
    assert replica.losses(STEPS) == pytest.approx(losses, rel=1e-5) and losses[0] != losses[-1]
    assert_alike(module, twin, tolerance)
    return replica


@pytest.mark.parametrize("optimizer", ["ours", "theirs"])
@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[HUGGING_FACE] * (BERT in TRAINS[name][0])) for name in TRAINS]
)
def test_a_job_gives_the_whole_batchs_losses_and_weights(tmp_path, case, optimizer, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    source, keys = TRAINS[case]
    if optimizer == "theirs":
        source += "\ndef sgd(model): return torch.optim.SGD(model.parameters(), 0.1)"
        keys = keys | {"optimizer": {"torch": "model.py:sgd"}}
    serving = assert_follows(job_of(tmp_path, source, **keys), device).program.serving
    assert ("test_loss" in serving.evaluate()) == ("test" in keys.get("data", ()))


@pytest.mark.parametrize("words", REFUSED)
def test_what_shards_would_get_wrong_is_refused_on_loading(tmp_path, words):
    source, keys = REFUSED[words]
    with pytest.raises(BadValue, match=words):
        load_program(job_of(tmp_path, source, **keys), "cpu")


def test_images_as_targets_are_laid_out_as_the_inputs_are(tmp_path):
    source = """
    def build():
        nn.init.dirac_((identity := nn.Conv2d(2, 2, 1, bias=False)).weight)
        return identity
    """
    images = noise(1, COUNT, 3, 5, 2)
    job = torch_job(tmp_path, source, "mse", x=images, y=images)
    assert train_alone(job, 1).losses(1) == [0]


def test_a_losss_own_parameters_train_and_are_saved(tmp_path):
    source = """
class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.heat = nn.Parameter(torch.ones(4))
    def forward(self, logits, y): return F.cross_entropy(logits * self.heat, y)
loss = Tempered()
"""
    job, names = job_of(tmp_path, source, **OWN_LOSS), runpy.run_path(tmp_path / "model.py")
    first, last = (train_alone(job, steps).program.serving.weights() for steps in (0, STEPS))
    both = names["build"]()
    both.loss = names["loss"]
    both.load_state_dict({name: torch.tensor(value) for name, value in first.items()})
    _, twin = oracle(both, lambda model: model.loss(model(names["x"].double()), names["y"]), STEPS)
    for name, value in twin.state_dict().items():
        np.testing.assert_allclose(last[name], value, atol=2e-6)
    assert (last["loss.heat"] != 1).all()


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_are_taken_as_pytorch_users_save_them(tmp_path, caplog, prefix, dtype):
    job = job_of(tmp_path, TIED, model={"weights": "start.safetensors"})
    given = {"0.weight": torch.randn(4, 5).to(dtype), "1.bias": torch.randn(4).to(dtype)}
    save_file({prefix + name: value for name, value in given.items()}, tmp_path / "start.safetensors")
    ours = trained(job, 0)[1].state_dict()
    assert all(ours[name].equal(value.float()) for name, value in given.items()) and not caplog.messages


def test_no_decay_a_linear_schedule_and_epochs_are_pytorchs(tmp_path):
    source = "def build(): return nn.Sequential(nn.Linear(6, 5), nn.LayerNorm(5), nn.Linear(5, 4))"
    settings = {"type": "adamw", "lr": 0.05, "weight_decay": 2, "schedule": "linear"}
    job = job_of(tmp_path, source, optimizer=settings | {"no_decay": ["vectors", "2"]}, epochs=STEPS)

    def make(parameters):
        decayed, *others = parameters
        groups = [{"params": [decayed]}, {"params": others, "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, 0.05, weight_decay=2)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
        optimizer.register_step_post_hook(lambda *_: schedule.step())
        return optimizer

    assert assert_follows(job, tolerance=2e-5, make=make).program.default_steps == STEPS


def test_their_optimiser_and_scheduler_run_as_they_do_alone(tmp_path):
    source = """
def make(model):
    optimizer = torch.optim.RMSprop(model.parameters(), 0.01, momentum=0.5)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)
"""
    job = job_of(tmp_path, source, optimizer={"torch": "model.py:make", "clip": 0.1})

    def make(parameters):
        optimizer = torch.optim.RMSprop(parameters := list(parameters), 0.01, momentum=0.5)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)

        @optimizer.register_step_pre_hook
        def clip(*_):
            torch.nn.utils.clip_grad_norm_(parameters, 0.1)

        optimizer.register_step_post_hook(lambda *_: schedule.step())
        return optimizer

    assert_follows(job, tolerance=2e-5, make=make)


@pytest.mark.parametrize(("drop_last", "steps"), [(False, 9), (True, 6)])
def test_drop_last_leaves_out_each_epochs_short_batch(tmp_path, drop_last, steps):
    source = """
seen = []
def loss(logits, y):
    seen.append(len(y))
    return F.cross_entropy(logits, y)
"""
    job = job_of(tmp_path, source, **OWN_LOSS, batch=7, shards=1, epochs=3, drop_last=drop_last)
    replica = train_alone(job, 0)
    (seen := replica.program.source._loaded.user.own_loss.__globals__["seen"]).clear()
    while replica.step < replica.end:
        replica.run_alone(replica.end)
    assert replica.step == steps and seen == [7, 7, 4][: 3 - drop_last] * 3


def test_any_number_of_workers_gives_the_same_bits(tmp_path):
    source = """
import random, numpy
class Shaken(TensorDataset):
    def __getitem__(self, index):
        return x[index] + torch.rand(6) * random.random() + numpy.random.rand(), y[index]
def data(): return Shaken(x, y)
def build(): return nn.Sequential(nn.Dropout(), nn.Linear(6, 4))
"""
    digests = set()
    for workers in (0, 1, 3):
        job = job_of(tmp_path, source, batch=7, data={"train": "model.py:data", "workers": workers})
        digests.add((replica := train_alone(job, 8)).snapshot().digest)
        assert bool(replica.program.source._feed._ahead) == bool(workers)
    assert len(digests) == 1
