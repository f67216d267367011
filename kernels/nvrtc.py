"""Compile the .cu files of this folder with NVRTC, which needs no GPU, and cache the images."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from cuda.bindings import nvrtc

from mesh.kernels import DeviceError

FOLDER = Path(__file__).parent
# These make every operation the correctly rounded one that the CPU does.
_OPTIONS = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true", "--std=c++17")


def image(file: str, arch: str) -> bytes:
    """The cubin of `file`.cu, cached by its source, the options, the compiler's version and `arch`."""
    source = (FOLDER / f"{file}.cu").read_bytes()
    headers = {path.name.encode(): path.read_bytes() for path in sorted(FOLDER.glob("*.cuh"))}
    options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={arch}")]
    key = hashlib.sha256(repr((source, headers, options, version())).encode()).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lockstep-mesh"
    cached = cache / f"{file}-{key[:32]}.cubin"
    with contextlib.suppress(OSError):
        stored = cached.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    cubin = _compile(file, source, headers, options)
    # A cache that cannot be written only costs time.
    with contextlib.suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cache, delete=False) as partial:
            partial.write(hashlib.sha256(cubin).digest() + cubin)
        os.replace(partial.name, cached)
    return cubin


def version() -> tuple[int, int]:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise DeviceError("the NVRTC library is missing; install nvidia-cuda-nvrtc") from error
    return major, minor


def _compile(file: str, source: bytes, headers: dict[bytes, bytes], options: list[bytes]) -> bytes:
    name = f"{file}.cu".encode()
    _, program = nvrtc.nvrtcCreateProgram(source, name, len(headers), list(headers.values()), list(headers))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(f"NVRTC cannot build {file}.cu: {log[:-1].decode(errors='replace')}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
