"""The work that is measured, and how we run it."""

import atexit
import functools
import json
import os
import pydoc_data.topics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.support.daemons import free_port

#: Our figure and, by variant, what it is compared with.
Trial = tuple[float, dict[str, float]]
Row = Callable[[], Trial]

ROOT = Path(__file__).parent.parent
MESH = (sys.executable, "-m", "mesh")
FASHION_TRAIN = Path("/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz")
TEXT = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items())).encode()
SCRATCH = tempfile.TemporaryDirectory(prefix="mesh-bench-")
_RIVALS: dict[tuple[object, ...], list[subprocess.Popen[str]]] = {}

_CNN = """layers = [
  { type = "conv", filters = 16 }, { type = "relu" },
  { type = "conv", filters = 32, stride = 2 }, { type = "relu" },
  { type = "conv", filters = 32, stride = 2 }, { type = "relu" },
  { type = "flatten" }, { type = "dense", units = 10 },
]
"""
_TORCH = 'torch = "{}:mlp"\n'.format(ROOT / "bench/rival.py")


def job_of(work: str) -> Path | None:
    return None if work == "cubic" else network_job(work)


@functools.cache
def network_job(work: str) -> Path:
    """No job has a test set, since scoring it is not timed."""
    text = (ROOT / "examples" / ("gpt.toml" if work == "gpt" else "fashion_mlp.toml")).read_text()
    text = "".join(line for line in text.splitlines(keepends=True) if not line.startswith("test ="))
    if model := {"cnn": _CNN, "torch": _TORCH}.get(work):
        text = text[: text.index("layers =")] + model + text[text.index("[optimizer]") :]
    job = Path(SCRATCH.name) / f"{work}.toml"
    job.write_text(text)
    job.with_name("text.txt").write_bytes(TEXT)
    return job


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    return done.stdout


def ours(work: str | Path, steps: int, *options: object) -> float:
    """Steps a second of `mesh run`, with its default audits and checkpoints, over loopback TCP."""
    job = job_of(work) if isinstance(work, str) else work
    arguments = *([job] if job else []), "--steps", steps, "--port", free_port(), "--json", *options
    return float(json.loads(output_of(*MESH, "run", *arguments))["steps_per_s"])


def ranks(module: str, world: int, *arguments: object) -> dict[str, float]:
    """One measurement by `world` processes of a module. They sleep until the next, so as to compile once."""
    key = module, world, *arguments
    if key not in _RIVALS:
        dismiss_rivals()
        # The allocator's settings that our daemons choose for themselves.
        env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
        command, port = [sys.executable, "-m", module, *map(str, arguments)], str(free_port())
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        _RIVALS[key] = [
            subprocess.Popen([*command, str(k), str(world), port], cwd=ROOT, env=env, **pipes)
            for k in range(world)
        ]
    for process in _RIVALS[key]:
        print(file=process.stdin, flush=True)
    lines = [next((line for line in p.stdout or () if line.startswith("{")), "") for p in _RIVALS[key]]
    if not all(lines):
        raise RuntimeError(f"{module} has failed")
    return dict(json.loads(lines[0]))


@atexit.register
def dismiss_rivals() -> None:
    for process in (process for group in _RIVALS.values() for process in group):
        process.kill()
        process.wait()
    _RIVALS.clear()
