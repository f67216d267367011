"""Make PyTorch repeatable on a backend's device, and say what its bits still depend on."""

import os
import platform
import random
import re
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from mesh.kernels import DeviceError
from mesh.kernels.core.backend import Backend
from mesh.kernels.core.tensor import Tensor
from mesh.views.spec.fingerprint import runtime_part

if TYPE_CHECKING:
    from mesh.kernels.cuda.backend import CudaBackend

_TF32_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")


class Runtime:
    """Precision stays PyTorch's own, with TF32 in cuDNN: the bits of stored runs depend on it."""

    def __init__(self, backend: Backend, threads: int) -> None:
        self.backend, self._threads, self.device = backend, threads, torch.device(backend.name)
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
        self._generators = [torch.default_generator]
        if backend.name == "cuda":
            if not torch.cuda.is_available():
                raise DeviceError(f"--device cuda: PyTorch {torch.__version__} cannot use the GPU")
            # One stream for PyTorch's launches and ours keeps them in order.
            torch.cuda.set_stream(torch.cuda.ExternalStream(int(cast("CudaBackend", backend).stream)))
            self._generators.append(torch.cuda.default_generators[torch.cuda.current_device()])

    @property
    def fingerprint(self) -> dict[str, str]:
        build = f"{torch.__version__} ({torch.version.git_version[:10]})"
        if self.backend.name != "cuda":
            return runtime_part(build, _processor(), self._threads, None)
        overrides = [f"{name}={os.environ[name]}" for name in _TF32_VARIABLES if name in os.environ]
        return runtime_part(build, self.backend.description, self._threads, overrides)

    def seed(self, key: int) -> None:
        """Seed every generator that a model or a data set is likely to draw from."""
        for generator in self._generators:
            generator.manual_seed(key)
        random.seed(key)
        np.random.seed(key % 2**32)

    def view(self, vector: Tensor) -> torch.Tensor:
        """A backend's vector of floats, as PyTorch's. The caller keeps it alive."""
        interface = {"shape": vector.shape, "typestr": "<f4", "data": (vector.address, False), "version": 3}
        if self.backend.name == "cuda":
            return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)
        return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface)))


def _processor() -> str:
    """Math libraries choose their code by the CPU's maker and generation, as well as its instructions."""
    info = Path("/proc/cpuinfo")
    pattern = r"^(?:vendor_id|cpu family|model|CPU implementer|CPU part)\s*: (.*)$"
    model = re.findall(pattern, info.read_text().partition("\n\n")[0], re.M) if info.exists() else []
    return " ".join(["CPU", platform.machine(), *model, torch.backends.cpu.get_cpu_capability()])
