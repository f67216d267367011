"""PyTorch's products in TF32: a GPU's own, or on a CPU with their factors rounded to its 11 bits."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _Rounding(TorchDispatchMode):
    """Attention stays in float32, which is about what it has on a GPU."""

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if operator in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            args = (
                *args[:-2],
                *((x.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32) for x in args[-2:]),
            )
        return operator(*args, **kwargs or {})


@contextmanager
def _on_tensor_cores():
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def tf32(device):
    return _Rounding() if device == "cpu" else _on_tensor_cores()
