"""Train your own PyTorch loop in lockstep. docs/loop.md explains these names."""

from mesh.peers.script.join import join
from mesh.peers.script.place import init
from mesh.views.pytorch.loop.step import Step
from mesh.views.pytorch.losses import model_loss

__all__ = ["Step", "init", "join", "model_loss"]
