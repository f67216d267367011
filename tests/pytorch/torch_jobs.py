"""Job files for PyTorch models, whose source a test gives as text."""

import runpy
import textwrap

import torch

from tests.support.jobs import write_job

PLAIN = "def build(): return nn.Sequential(nn.Linear(7, 16), nn.Tanh(), nn.Linear(16, 3))"


def torch_job(folder, source=PLAIN, loss="cross_entropy", model=(), **keys):
    job = write_job(folder, model={"torch": "model.py:build", "loss": loss, **dict(model)}, **keys)
    (folder / "model.py").write_text("import torch\nfrom torch import nn\n" + textwrap.dedent(source))
    return job


def loaded(script, weights):
    module = runpy.run_path(script)["build"]()
    module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    return module
