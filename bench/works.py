"""The work that is measured, and how we run it."""

import json
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
FASHION_TRAIN = Path("/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz")
#: Each work's job file, and a number of steps that takes some seconds.
WORKS = {"cubic": (None, 60_000), "mlp": (ROOT / "examples/fashion_mlp.toml", 1500)}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def ours(work, *options):
    """Steps a second of `mesh run`, over loopback TCP as the rival is."""
    job, steps = WORKS[work]
    arguments = [*([job] if job else []), "--steps", steps, "--port", free_port(), "--json", *options]
    command = [sys.executable, "-m", "mesh", "run", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return json.loads(result.stdout)["steps_per_s"]
