"""Train a user's torch.nn.Module in lockstep. Nothing outside this package imports PyTorch.

Imports: views.training, kernels.cuda.
"""

import importlib.util

from mesh.errors import BadValue

if importlib.util.find_spec("torch") is None:
    raise BadValue("model.torch needs PyTorch: install the [torch] extra of lockstep-mesh")
