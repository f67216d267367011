"""Train your own PyTorch loop in lockstep. docs/loop.md and docs/exact.md explain these names."""

from mesh.peers.script.join import join
from mesh.peers.script.place import init
from mesh.views.pytorch.exact.errors import NotExact
from mesh.views.pytorch.exact.mode import exact
from mesh.views.pytorch.loop.step import Step
from mesh.views.pytorch.losses import model_loss

__all__ = ["NotExact", "Step", "exact", "init", "join", "model_loss"]
