"""Compile CUDA kernels with NVRTC, which needs no GPU, and cache the images."""

import contextlib
import hashlib
import os
import re
import struct
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from cuda.bindings import nvrtc

from mesh.kernels import DeviceError, source_files
from mesh.kernels.core.manifest import Variant

# The first four make every operation the correctly rounded one that the CPU does.
_OPTIONS = (
    *("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"),
    *("--std=c++17", "--device-as-default-execution-space", "--ptxas-options=-v"),
)
_USAGE = struct.Struct("<II")
_HOPPER = 90
#: The newest instructions that tensor cores are given. Lowering it runs an older card's path on a newer one.
newest_generation = _HOPPER


@dataclass(frozen=True)
class Image:
    cubin: bytes
    registers: int
    shared_bytes: int


def entry_name(variant: Variant) -> str:
    return re.sub(r"\W+", "_", variant.name).rstrip("_")


def source(variant: Variant, arch: str) -> str:
    """The twin's file and an entry point made from the manifest, so that the compiler compares the two."""
    kernel, layout = variant.kernel, variant.kernel.layout
    call = kernel.twin_name + variant.template_arguments
    bounds = f"{block_threads(variant, arch)}, {variant.evaluate(kernel.resident)}"
    parameters = ", ".join(f"{kind} {name}_" for name, kind in layout.items())
    twin = kernel.preamble(variant.tuning) + kernel.twin_file.read_text()
    return twin + (
        f'\nextern "C" __global__ void __launch_bounds__({bounds}) {entry_name(variant)}({parameters}) {{\n'
        f"  twin::{call}({', '.join(f'{name}_' for name in layout)});\n}}\n"
    )


def generation(arch: str) -> int:
    """No later card has Hopper's own instructions."""
    capability = int(re.sub(r"\D", "", arch) or 0)
    return min(capability if capability <= _HOPPER else 80, newest_generation)


def dynamic_shared_bytes(variant: Variant, arch: str) -> int:
    return variant.evaluate(variant.kernel.hopper_shared) if generation(arch) == _HOPPER else 0


def block_threads(variant: Variant, arch: str) -> int:
    return variant.evaluate(variant.kernel.block) + variant.kernel.hopper_helpers * (
        generation(arch) == _HOPPER
    )


def images(variants: Iterable[Variant], arch: str) -> list[Image]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda variant: _image(variant, arch), variants))


def version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise DeviceError("the NVRTC library is missing; install nvidia-cuda-nvrtc") from error
    return major, minor


def require_support(arch: str, gpu: str) -> None:
    major, minor = version()
    _, numbers = nvrtc.nvrtcGetSupportedArchs()
    if arch not in (known := [f"sm_{number}" for number in numbers]):
        raise DeviceError(
            f"the {gpu} is {arch}, and NVRTC {major}.{minor} builds only for {', '.join(known)}"
        )


def _image(variant: Variant, arch: str) -> Image:
    """Cached by its source, the options, the compiler's version and `arch`."""
    text = source(variant, arch).encode()
    headers = _headers()
    target = f"--gpu-architecture={'sm_90a' if dynamic_shared_bytes(variant, arch) else arch}"
    paths = [f"-DGENERATION={generation(arch)}"] * variant.kernel.tensor_cores
    options = [option.encode() for option in (*_OPTIONS, target, *paths)]
    key = hashlib.sha256(repr((text, headers, options, version())).encode()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep-mesh"
    cached = cache / f"{variant.kernel.name}-{key[:32]}.image"
    with contextlib.suppress(OSError):
        stored = cached.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return Image(stored[32 + _USAGE.size :], *_USAGE.unpack_from(stored, 32))
    image = _compile(variant, text, headers, options)
    body = _USAGE.pack(image.registers, image.shared_bytes) + image.cubin
    # A cache that cannot be written only costs time.
    with contextlib.suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cache, delete=False) as partial:
            partial.write(hashlib.sha256(body).digest() + body)
        os.replace(partial.name, cached)
    return image


def _headers() -> dict[bytes, bytes]:
    """A source includes them by their bare names."""
    headers: dict[bytes, bytes] = {}
    for path in source_files("*.cuh"):
        if path.name.encode() in headers:
            raise DeviceError(f"two CUDA headers are named {path.name}")
        headers[path.name.encode()] = path.read_bytes()
    return headers


def _compile(variant: Variant, text: bytes, headers: dict[bytes, bytes], options: list[bytes]) -> Image:
    file = variant.kernel.twin_file.name.encode()
    _, program = nvrtc.nvrtcCreateProgram(text, file, len(headers), list(headers.values()), list(headers))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        raw = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, raw)
        log = raw[:-1].decode(errors="replace")
        if failed:
            raise DeviceError(f"NVRTC cannot build {variant.name}: {log}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    registers, shared = (re.search(rf"(\d+) {what}", log) for what in ("registers", "bytes smem"))
    return Image(cubin, int(registers[1]) if registers else 0, int(shared[1]) if shared else 0)
