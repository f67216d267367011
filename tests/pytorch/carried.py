"""Programs for the tests of carriers, each with something that makes its gradients awkward to send early."""

from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mesh.torch import exact
from mesh.views.programs import load_program
from mesh.views.pytorch.loop.script import ScriptParts, Settings
from tests.pytorch.torch_jobs import torch_job
from tests.support.wires import host_round

SHARDS = 7
JOB = """
def build():
    return nn.Sequential(nn.Linear(7, 21), nn.BatchNorm1d(21), nn.Tanh(), nn.Linear(21, 19), nn.Linear(19, 3))

def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)
"""


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.is_odd = kind, False
        self.table = nn.Embedding(11, 12, sparse=kind == "sparse")
        self.layers = nn.ModuleList(nn.Linear(12, 12) for _ in range(3))
        self.norm = nn.BatchNorm1d(12) if kind == "buffers" else nn.Identity()
        self.head = nn.Linear(12, 11)
        if kind == "tied":
            self.head.weight = self.table.weight
        if kind == "sparse":
            self.last_table = nn.Embedding(11, 11, sparse=True)

    def forward(self, ids):
        x = self.norm(self.table(ids).flatten(0, 1))
        if self.kind == "clamped" and x.requires_grad:
            x.register_hook(self._clamp)
        for place, layer in enumerate(self.layers):
            if self.kind == "reentrant" or self.is_odd:
                x = checkpoint(self.layers[2], checkpoint(layer, x, use_reentrant=True), use_reentrant=True)
            elif self.kind != "unused" or place != 1:
                x = layer(x).tanh()
        return self.head(x) + (self.last_table(ids.flatten()) if self.kind == "sparse" else 0)

    def _clamp(self, _gradient):
        self.head.weight.grad.data.clamp_(-0.01, 0.01)


KINDS = (
    "plain",
    "tied",
    "unused",
    "sparse",
    "buffers",
    "reentrant",
    "clamped",
    "ignored",
    "twice",
    "bfloat16",
    "float16",
    "exact",
)


@contextmanager
def script(kind, device="cpu", shards=SHARDS):
    """The program of a loop, and its model. An epoch's second batch has fewer examples than shards."""
    with ExitStack() as stack, exact() if kind == "exact" else nullcontext():
        torch.manual_seed(0)
        model = Net(kind).to(device, getattr(torch, kind) if "float" in kind else None)
        data = torch.utils.data.TensorDataset(torch.randint(11, (19, 3)), torch.randint(11, (19, 3)))
        if kind == "ignored":
            data.tensors[1][::2] = -100
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        settings = Settings(14, shards, None, None, 0, False, 0, 1, False, "stop")
        program = ScriptParts(model, optimizer, data, None, None, None, settings).open_program(stack, None, 1)

        def loss(batch):
            labels = batch[1].flatten()
            total = functional.cross_entropy(model(batch[0]).float(), labels, reduction="sum")
            return total, (labels >= 0).sum(), {"rows": len(labels)}

        def loop():
            while True:
                with program.stepping(program.step, lambda: False) as step:
                    if kind == "twice":
                        step.backward(loss, model.layers)
                        optimizer.step()
                    step.backward(loss)
                    optimizer.step()
                program.next_step()

        stack.enter_context(program.hooks.installed())
        initial = b"".join(program.state.save())
        program.initial = lambda: initial
        program.hand_to(loop)
        yield started(program, shards), model


def job_program(folder, optimizer, device="cpu"):
    job = torch_job(folder, JOB, optimizer=optimizer, shards=SHARDS, batch=42, drop_last=True)
    return started(load_program(job, device), SHARDS)


def started(program, shards):
    program.reset(shards, 0)
    program.page.lr = program.initial_rate
    return program


def take_step(program, step, carrier, take_round, shards=SHARDS):
    """`take_round` is for those that the carrier carries."""
    if not hasattr(program, "begin"):
        assert take_round()
        return
    program.begin(step)
    while program.is_in_step:
        assert take_round() if carrier.carries_round else host_round(program, step, shards)
