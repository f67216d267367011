"""Manifests: refused launches, compiled images, and the order that launches may take."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from mesh.kernels import DeviceError, LaunchError, Refusal
from mesh.kernels.basic.elementwise import add
from mesh.kernels.catalog import all_variants, describe
from mesh.kernels.core.manifest import KERNELS, kernel
from mesh.kernels.core.tensor import Memory
from mesh.kernels.cuda.order import prerequisites
from mesh.kernels.devices import open_backend
from mesh.kernels.nn.activations import Curve, activate
from tests.support.daemons import mesh
from tests.support.jobs import ROOT


def test_a_launch_that_breaks_its_manifest_is_refused_with_a_stable_code(backend):
    x, y, whole = backend.zeros((8,)), backend.zeros((8,)), backend.zeros((4, 4))
    vast, other = (Memory(backend.name, address, 2**50).tensor((2**48,)) for address in (0, 2**50))
    foreign = Memory("elsewhere", 0, 32).tensor((8,))
    refusals = [
        (1, lambda: activate(Curve.RELU, x, y, 8)),
        (1, lambda: activate(99, x, y, 8, 0.0)),
        (1, lambda: activate(Curve.RELU, x, None, 8, 0.0)),
        (1, lambda: activate(Curve.RELU, x, y, 8.5, 0.0)),
        (1, lambda: activate(Curve.RELU, backend.zeros((8,), np.int32), y, 8, 0.0)),
        (2, lambda: activate(Curve.RELU, x, y, 9, 0.0)),
        (2, lambda: activate(Curve.RELU, x, y.memory.tensor((9,)), 9, 0.0)),
        (2, lambda: activate(Curve.RELU, x, y, -1, 0.0)),
        (3, lambda: activate(Curve.RELU, whole.narrow(1, 0, 2), y, 8, 0.0)),
        (4, lambda: activate(Curve.RELU, x.narrow(0, 0, 5), x.narrow(0, 3, 5), 5, 0.0)),
        (5, lambda: activate(Curve.RELU, vast, other, vast.size, 0.0)),
        (6, lambda: backend.bind([activate(Curve.RELU, foreign, y, 8, 0.0)])),
    ]
    for code, launch in refusals:
        with pytest.raises(LaunchError, match=f"code {code} ") as failure:
            launch()
        assert failure.value.code == code
    assert {code for code, _ in refusals} == set(Refusal)


def test_two_kernels_cannot_share_a_name():
    with pytest.raises(ValueError, match="already has a kernel named activations"):
        kernel("1", writes={})(activate.function)
    assert KERNELS["activations.activate"] is activate


def test_launches_wait_only_for_those_that_share_a_written_byte(cpu):
    a, b, c, d = (row for whole in [cpu.zeros((4, 3))] for row in (whole[i] for i in range(4)))
    launches = [add(a, a, b), add(a, a, c), add(b, c, d), add(d, d, a), add(b, b, b)]
    assert prerequisites(launches) == [[], [], [1, 0], [2], [2]]


def covering(variants):
    """Few variants that have each kernel with each value of each constant, and of each part of its tuning."""
    traits = {v: {(v.kernel.name, key) for key in (None, *v.settings.items())} for v in variants}
    left, chosen = set().union(*traits.values()), []
    while left:
        chosen.append(max(variants, key=lambda variant: len(traits[variant] & left)))
        left -= traits[chosen[-1]]
    return chosen


@pytest.mark.needs("cuda")
@pytest.mark.parametrize("choose", [covering, pytest.param(list, marks=pytest.mark.slow)])
def test_every_cuda_kernel_compiles_and_is_listed(choose):
    listed = describe(variants := choose(all_variants()), "sm_90")
    assert {variant.kernel.name for variant in variants} == set(KERNELS)
    dropout = [manifest for manifest in listed if "dropout" in manifest["name"]]
    assert json.loads(mesh("kernels", "dropout", "--json")) == dropout
    assert len({manifest["sha256"] for manifest in listed}) == len(listed)
    for manifest in listed:
        tensors = {name for name, kind in manifest["arguments"].items() if "*" in kind}
        assert tensors == {*manifest["reads"], *manifest["writes"]} and 0 < manifest["registers"] < 256
    assert "sha256" in mesh("kernels", "dropout") and "no kernel" in mesh("kernels", "zzz", fails=True)


@pytest.mark.needs("cuda")
def test_images_are_cached_by_source_options_compiler_and_architecture(tmp_path, monkeypatch):
    from mesh.kernels.cuda import nvrtc

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    variants, compiled, honest, source = all_variants()[:1], [], nvrtc._compile, nvrtc.source
    monkeypatch.setattr(nvrtc, "_compile", lambda *given: compiled.append(1) or honest(*given))
    assert nvrtc.images(variants, "sm_90") == nvrtc.images(variants, "sm_90") and len(compiled) == 1
    next(tmp_path.rglob("*.image")).write_bytes(b"damaged")
    assert nvrtc.images(variants, "sm_90")[0].cubin.startswith(b"\x7fELF") and len(compiled) == 2
    nvrtc.images(variants, "sm_80")
    for name, changed in (
        ("source", lambda *given: source(*given) + " "),
        ("_OPTIONS", nvrtc._OPTIONS[1:]),
        ("version", tuple),
    ):
        monkeypatch.setattr(nvrtc, name, changed)
        nvrtc.images(variants, "sm_90")
    assert len(compiled) == 6


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs NVIDIA's compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool):
    command = (
        "compute-sanitizer",
        "--tool",
        tool,
        "--error-exitcode",
        "9",
        sys.executable,
        "-m",
        "tests.support.sanitize",
    )
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "SUMMARY: 0 " in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]


@pytest.mark.needs("cuda")
def test_a_gpu_that_nvrtc_cannot_build_for_is_not_used(monkeypatch, caplog):
    from mesh.kernels.cuda import backend as cuda

    def call(function, *arguments):
        if function is cuda.driver.cuDeviceGetAttribute:
            return major if arguments[0].name.endswith("MAJOR") else 0
        return b"Old Card\0" if function is cuda.driver.cuDeviceGetName else 0

    monkeypatch.setattr(cuda, "call", call)
    major = 9
    assert open_backend("auto").name == "cuda"
    major = 7
    assert open_backend("auto").name == "cpu" and "chose cpu: the Old Card is sm_70" in caplog.text
    with pytest.raises(DeviceError, match=r"--device cuda: .* Old Card is sm_70, and NVRTC .* sm_90"):
        open_backend("cuda")
