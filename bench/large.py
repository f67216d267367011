"""GPT-2 small as layers: its speed, its memory, and what audits and checkpoints cost it."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from bench.works import MESH, ROOT, SCRATCH, Row, Trial, network_job, ours, output_of
from mesh.core import Replica, Settings
from mesh.kernels.devices import open_backend
from mesh.log import ControlLog, Entry
from mesh.ops import Op
from mesh.peers.node.peer import Peer, PeerOptions
from mesh.peers.store.folder import StateFolder
from mesh.state import audit
from mesh.views.inference.sampler import Sampling
from mesh.views.inference.saved import SavedNetwork
from mesh.views.programs import load_program
from mesh.views.spec.workload import Workload
from tests.support.daemons import free_port

VOCABULARY, CONTEXT, BATCH = 50257, 1024, 16


@functools.cache
def gpt2_job(precision: str, batch: int = BATCH, blocks: int = 12, context: int = CONTEXT) -> Path:
    """The example GPT at that size. Its head is not tied: 12 blocks have 163M parameters, and 3 have 99M."""
    text = (ROOT / "examples/gpt.toml").read_text()
    for old, new in {
        "batch = 32": f'batch = {batch}\nprecision = "{precision}"',
        'train = "text.txt"': f'train = "ids.npy"\nvocabulary = {VOCABULARY}\nholdout = 0.0',
        "context = 64": f"context = {context}",
        "= 128": "= 768",
        "times = 4": f"times = {blocks}",
        "heads = 4": "heads = 12",
        "units = 512": "units = 3072",
        "units = 256": f"units = {VOCABULARY}",
        "steps = 1500": "steps = 100_000",
        "lr = 0.003": "lr = 0.0003",
    }.items():
        assert old in text
        text = text.replace(old, new)
    job = Path(SCRATCH.name, f"gpt2-{precision}-{batch}-{blocks}-{context}.toml")
    job.write_text(text)
    np.save(job.with_name("ids.npy"), np.random.default_rng(0).integers(VOCABULARY, size=1 << 20))
    return job


def steady_rate(program: Workload, settings: Settings, seconds: float, checkpoints: int = 0) -> float:
    """A lone peer's steps a second after its first second, in a time that holds so many checkpoints."""
    run_alone, ends = program.run_alone, list[tuple[int, float]]()

    def timed(step: int, count: int) -> int:
        ends.append((step + (done := run_alone(step, count)), time.perf_counter()))
        return done

    with tempfile.TemporaryDirectory() as path, mock.patch.object(program, "run_alone", timed):
        state = Path(path, "state")
        with Peer(PeerOptions(settings, [f"ipc://{path}/0"], state), lambda: program) as peer:
            peer.init()
            peer.poll(1)
            first, began_s = ends[-1]
            peer.poll(seconds)
            assert len(list(state.rglob("*.ckpt"))) >= checkpoints
    return (ends[-1][0] - first) / (ends[-1][1] - began_s)


def speed(precision: str, *rivals: str) -> Trial:
    """The ratio is to the quickest rival."""
    mine = steady_rate(load_program(gpt2_job(precision), "cuda"), Settings(0, 1), 10) * BATCH * CONTEXT
    return mine, json.loads(output_of(sys.executable, "-m", "bench.large_rival", *rivals))


def upkeep() -> Trial:
    """With ten times the usual audits and checkpoints, this state has one of each in 20 s."""
    program, neither = (
        load_program(gpt2_job("fixed16"), "cuda"),
        Settings(0, 1, checkpoint_s=1e9, audit_s=3600),
    )
    with mock.patch.object(audit, "_AUDITED_BYTES_PER_S", 10 * audit._AUDITED_BYTES_PER_S):  # noqa: SLF001
        return steady_rate(program, Settings(0, 1), 49, 1), {"none": steady_rate(program, neither, 10)}


def stall(device: str) -> Trial:
    """The seconds for which an audit holds up training, and those until its digest is known."""
    with tempfile.TemporaryDirectory() as path, contextlib.closing(StateFolder(Path(path))) as folder:
        program = load_program(gpt2_job("fixed16", 1, context=64), device, os.cpu_count() or 1)
        replica = Replica(program, ControlLog([Entry(Op.INIT, shards=1)]), store=folder)
        replica.reset()
        # The first turn compiles.
        for step in (1, 2):
            replica.run_alone(step)
            started = time.perf_counter()
            snapshot, held_s = replica.snapshot(), time.perf_counter() - started
            snapshot.wait_for_digest()
        return held_s, {"with the digest": time.perf_counter() - started}


def generation() -> Trial:
    """Tokens a second after a prompt of 512, and after one that fills the context, where no cache helps."""
    serving = load_program(gpt2_job("fp32"), "cpu").serving
    assert serving and serving.card.model
    model = SavedNetwork(serving.card.model, serving.card.features, serving.weights(), open_backend("cpu", 2))

    def seconds(prompt: int, count: int) -> float:
        started = time.perf_counter()
        list(model.generate(range(prompt), Sampling(budget=count)))
        return time.perf_counter() - started

    def rate(prompt: int, count: int) -> float:
        seconds(prompt, 1)
        return count / (seconds(prompt, 1 + count) - seconds(prompt, 1))

    return rate(512, 100), {"whole passes": rate(CONTEXT, 3)}


def peak(measure: Callable[[psutil.Process], float], job: Path, *options: object) -> float:
    """The most that `measure` gives for any peer of a run, which ends with an export."""
    with tempfile.TemporaryDirectory() as out:
        command = *MESH, "run", job, "--out", out, "--port", free_port(), *options
        run, most = psutil.Popen(list(map(str, command)), cwd=ROOT, stdout=subprocess.DEVNULL), 0.0
        while run.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                most = max([most, *map(measure, run.children())])
            time.sleep(0.05)
    if run.returncode:
        raise RuntimeError(f"{command} failed")
    return most


def host_memory(peers: int) -> Trial:
    """The kernel's own high-water mark of resident memory, in MB."""

    def resident(peer: psutil.Process) -> float:
        found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{peer.pid}/status").read_text())
        return int(found[1]) * 1024e-6 if found else 0.0

    parameters = 2 * VOCABULARY * 768 + VOCABULARY + (CONTEXT + 2) * 768 + 3 * (12 * 768 + 13) * 768
    most = peak(resident, gpt2_job("fp32", 4, 3), "--steps", 4, "--peers", peers)
    return most, {"the weights": 4e-6 * parameters}


def card_memory() -> Trial:
    """In MB, by the driver, so with the context. Nothing else may use the card."""

    def used(_peer: object) -> float:
        query = "nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"
        return float(output_of(*query)) * 2**20 / 1e6

    return peak(used, gpt2_job("fp32"), "--steps", 10, "--peers", 1, "--device", "cuda"), {}


def example_gpt() -> Trial:
    plain = network_job("gpt")
    (job := plain.with_name("gpt-fixed16.toml")).write_text('precision = "fixed16"\n' + plain.read_text())
    return ours(job, 100, "--peers", 1), {"our float32": ours(plain, 100, "--peers", 1)}


ROWS: dict[str, Row] = {
    "cpu fixed16 gpt one peer": example_gpt,
    "cpu large MB, one peer": partial(host_memory, 1),
    "cpu large MB, pair": partial(host_memory, 2),
    "cpu large audit s": partial(stall, "cpu"),
    "cpu large generation tokens/s": generation,
    "gpu large audit s": partial(stall, "cuda"),
    "gpu large tenfold audits and checkpoints": upkeep,
    "gpu large float32 tokens/s": partial(speed, "fp32", "eager float32"),
    "gpu large float32 MB": card_memory,
    "gpu large fixed16 / TF32 tokens/s": partial(speed, "fixed16", "compiled TF32"),
    "gpu large fixed16 / bf16 tokens/s": partial(speed, "fixed16", "compiled bf16"),
}
