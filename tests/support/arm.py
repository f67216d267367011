"""An aarch64 Python under QEMU, unpacked into a cache folder. Nothing is installed on the machine.

`python -m tests.support.arm` builds it, and prints the path of a program that runs it.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.support.jobs import ROOT

TOOLS = ("apt-get", "dpkg", "dpkg-deb")
PROCESSOR = "neoverse-n1"
# LLVM would look for these in /proc/cpuinfo, which describes the host.
_FEATURES = "+neon,+fp-armv8,+lse,+crc"
_PACKAGES = ("python3", "libstdc++6")


def missing_tools():
    return [tool for tool in TOOLS if not shutil.which(tool)]


def python():
    """The path of a program that takes Python's arguments. It is also that Python's `sys.executable`."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    recipe = hashlib.sha256(Path(__file__).read_bytes() + repr(requirements).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lockstep-mesh-arm")
    folder.mkdir(parents=True, exist_ok=True)
    root, stamp = folder / "root", folder / "recipe"
    program = root / "usr/bin/emulated-python"
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != recipe:
            stamp.unlink(missing_ok=True)
            shutil.rmtree(root, ignore_errors=True)
            _unpack_debian(folder / "apt", root)
            _write_program(program, root, folder / "kernels")
            _install_wheels(program, root / "usr/lib/python3/dist-packages", requirements)
            stamp.write_text(recipe)
    return program


def _output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not done.returncode, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def _unpack_debian(state, root):
    """Apt has the machine's sources, but lists and a status of its own, and none of the machine's hooks."""
    shutil.rmtree(state, ignore_errors=True)
    for name in ("lists/partial", "archives/partial"):
        (state / name).mkdir(parents=True)
    (state / "status").touch()
    host = _output("dpkg", "--print-architecture").strip()
    hooks = ("APT::Update::Pre-Invoke", "APT::Update::Post-Invoke", "APT::Update::Post-Invoke-Success")
    (state / "apt.conf").write_text(
        "".join(f"#clear {name};\n" for name in (*hooks, "APT::Architectures"))
        + f'APT::Architecture "arm64"; APT::Architectures {{ "arm64"; "{host}"; }};\n'
        + f'Dir::State "{state}"; Dir::State::status "{state}/status"; Dir::Cache "{state}";\n'
    )
    apt = "apt-get", "--config-file", state / "apt.conf", "--quiet", "--yes"
    _output(*apt, "update")
    _output(*apt, "install", "--download-only", "--no-install-recommends", *_PACKAGES)
    _output(*apt, "download", f"qemu-user-static:{host}", cwd=state / "archives")
    for package in sorted(state.glob("archives/*.deb")):
        _output("dpkg-deb", "--extract", package, root)
    shutil.rmtree(state)


def _write_program(program, root, kernels):
    """The kernel cannot start an Arm program by itself, so each child must go through this script too."""
    settings = {"NUMBA_CPU_NAME": PROCESSOR, "NUMBA_CPU_FEATURES": _FEATURES, "NUMBA_CACHE_DIR": kernels}
    settings["PYTHONNOUSERSITE"] = 1
    command = root / "usr/bin/qemu-aarch64-static", "-cpu", PROCESSOR, "-L", root, "-0", program
    program.write_text(
        "#!/bin/sh\nunset PYTHONDONTWRITEBYTECODE\n"
        + "".join(f"export {name}={shlex.quote(str(value))}\n" for name, value in settings.items())
        + f'exec {shlex.join(map(str, (*command, root / "usr/bin/python3")))} "$@"\n'
    )
    program.chmod(0o755)


def _install_wheels(program, target, requirements):
    question = "import os, sys; print('%d.%d' % sys.version_info[:2], os.confstr('CS_GNU_LIBC_VERSION'))"
    version, _, glibc = _output(program, "-c", question).split()
    newest = int(glibc.split(".")[1])
    tags = "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(newest, 16, -1))
    _output(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--target", target, "--only-binary", ":all:"),
        *("--python-version", version, *(f"--platform={tag}_aarch64" for tag in tags), *requirements),
    )


if __name__ == "__main__":
    print(python())
