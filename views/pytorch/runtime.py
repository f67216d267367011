"""Make PyTorch repeatable on a device, and say what its bits still depend on."""

import os
import platform
import random
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mesh.kernels import DeviceError
from mesh.views.pytorch.compiling import compile_repeatably
from mesh.views.spec.fingerprint import exact_part, runtime_part

_TF32_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")

# cuBLAS reads this once, and a script may multiply on the GPU before it joins.
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"


def choose_device(name: str) -> torch.device:
    """`name` is cpu, cuda or auto."""
    if name == "cuda" and not torch.cuda.is_available():
        raise DeviceError(f"--device cuda: PyTorch {torch.__version__} cannot use the GPU")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


class Runtime:
    """Its settings hold until `close`.

    Precision stays PyTorch's own, with TF32 in cuDNN: the bits of stored runs depend on it.
    """

    def __init__(self, device: torch.device, threads: int, description: str = "", exact: str = "") -> None:
        """If the caller runs the model in exact mode, `exact` is its precision."""
        self.device, self.name, self.threads, self._exact = device, device.type, threads, exact
        self._generators = [torch.default_generator]
        if self.name == "cuda":
            torch.cuda.init()
            index = torch.cuda.current_device() if device.index is None else device.index
            self._generators.append(torch.cuda.default_generators[index])
            description = description or torch.cuda.get_device_name(device)
        self.description = description or _processor()
        self._undo = undo = ExitStack()
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        if exact:
            return
        warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=warns_only,
        )
        torch.use_deterministic_algorithms(True)
        # cuDNN would time its algorithms, and peers could find different winners.
        for owner, name in (
            (torch.utils.deterministic, "fill_uninitialized_memory"),
            (torch.backends.cudnn, "benchmark"),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, False)
        compile_repeatably(self.name, undo)

    def close(self) -> None:
        self._undo.close()

    @property
    def fingerprint(self) -> dict[str, str]:
        if self._exact:
            return exact_part(self._exact)
        build = f"{torch.__version__} ({torch.version.git_version[:10]})"
        if self.name != "cuda":
            return runtime_part(build, _processor(), self.threads, None)
        overrides = [f"{name}={os.environ[name]}" for name in _TF32_VARIABLES if name in os.environ]
        return runtime_part(build, self.description, self.threads, overrides)

    @property
    def ordinal(self) -> int:
        """Of a GPU, among the visible ones."""
        return int(self._generators[1].device.index)

    @property
    def stream(self) -> int:
        """The handle of the GPU's stream on which the calling thread computes."""
        return int(torch.cuda.current_stream(self.ordinal).cuda_stream)

    def seed(self, key: int) -> None:
        """Seed every generator that a model or a data set is likely to draw from."""
        seed_host(key)
        self.seed_device(key)

    def seed_device(self, key: int) -> None:
        for generator in self._generators[1:]:
            generator.manual_seed(key)

    def staging(self, size: int) -> memoryview:
        """Host memory that the device reaches quickest."""
        return memoryview(torch.empty(size, dtype=torch.uint8, pin_memory=self.name == "cuda").numpy())


def seed_host(key: int) -> None:
    torch.default_generator.manual_seed(key)
    random.seed(key)
    np.random.seed(key % 2**32)


def host_generators() -> tuple[Any, ...]:
    return torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()


def set_host_generators(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(torch.from_numpy(states[0]))
    random.setstate(states[1])
    np.random.set_state(states[2])


@contextmanager
def generators_kept() -> Iterator[None]:
    states = host_generators()
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        try:
            yield
        finally:
            set_host_generators(states)


@contextmanager
def threads_set_to(count: int) -> Iterator[None]:
    if (before := torch.get_num_threads()) != count:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if before != count:
            torch.set_num_threads(before)


def _processor() -> str:
    """Math libraries choose their code by the CPU's maker and generation, as well as its instructions."""
    info = Path("/proc/cpuinfo")
    pattern = r"^(?:vendor_id|cpu family|model|CPU implementer|CPU part)\s*: (.*)$"
    model = re.findall(pattern, info.read_text().partition("\n\n")[0], re.M) if info.exists() else []
    return " ".join(["CPU", platform.machine(), *model, torch.backends.cpu.get_cpu_capability()])
