"""Train a user's torch.nn.Module in lockstep. Nothing outside this package imports PyTorch.

The modules here serve both `loop`, which is a user's own loop, and `job`, which is a job file's model.
Either may run under `exact`.

Imports: views.training, views.caller, kernels.cuda, kernels.pointwise, kernels.axes.
"""

import importlib.util

from mesh.errors import BadValue

if importlib.util.find_spec("torch") is None:
    raise BadValue("this needs PyTorch: install the [torch] extra of lockstep-mesh")
