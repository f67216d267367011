"""What the service costs: start-up, faults, audits, encryption, delay, peers, and larger models and data."""

import contextlib
import functools
import queue
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from bench.works import FASHION_TRAIN, MESH, ROOT, SCRATCH, Row, Trial, job_of, network_job, ours, output_of
from mesh.views.data.arrays import idx_labels_beside, read_idx
from tests.support.daemons import Group, free_endpoint, free_port

_ONE_STEP = """
import torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
model(torch.ones(32, 4)).square().mean().backward()
torch.optim.SGD(model.parameters(), 0.005).step()
torch.distributed.destroy_process_group()
"""


def time_and_memory(*command: object) -> tuple[float, float]:
    """Seconds to the command's end, and the most MB that one of its children held."""
    started, most = time.perf_counter(), 0
    process = psutil.Popen(
        list(map(str, command)), cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            most = max([most, *(child.memory_info().rss for child in process.children())])
        time.sleep(0.03)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - started, most / 1e6


def start_up(figure: int) -> Trial:
    script = Path(SCRATCH.name) / "one_step.py"
    script.write_text(_ONE_STEP)
    torchrun = (
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    theirs = time_and_memory(sys.executable, "-m", *torchrun, script)
    return time_and_memory(*MESH, "run", "--steps", 1)[figure], {"torchrun": theirs[figure]}


@contextlib.contextmanager
def group_of(work: str, peers: int = 2, **options: object) -> Iterator[Group]:
    with tempfile.TemporaryDirectory() as folder:
        group = Group(Path(folder) / "group", peers, job_of(work), **options)
        try:
            yield group
        finally:
            with contextlib.redirect_stdout(None):
                group.close()


def rate_of(group: Group, seconds: float = 3.0) -> float:
    group[0].init(steps=10**9)
    first, started = group.advance(0, 20)["step"], time.perf_counter()
    time.sleep(seconds)
    return int(group[0].status(digest=False)["step"] - first) / (time.perf_counter() - started)


def fault(rejoin: bool) -> Trial:
    """Seconds from a kill to the survivor's next step, or from a start on an empty folder to a step."""
    with group_of("mlp", on_loss="cover", timeout=1) as group:
        rate_of(group, 0.5)
        started = time.perf_counter()
        group.kill(0)
        group.advance(1, 3)
        if rejoin:
            shutil.rmtree(group.state(0))
            started = time.perf_counter()
            group.start(0)
            group.until(0, lambda status: status["counters"]["steps"] > 0)
        return time.perf_counter() - started, {}


def upkeep(work: str, steps: int) -> Trial:
    return ours(work, steps), {"none": ours(work, steps, "--audit-every", 3600, "--checkpoint-every", 10**9)}


def curve(work: str) -> Trial:
    with tempfile.TemporaryDirectory() as keys:
        output_of(*MESH, "keygen", keys)
        with group_of(work, keys=keys) as group:
            sealed = rate_of(group)
    with group_of(work) as group:
        return sealed, {"plain": rate_of(group)}


def memory_growth() -> Trial:
    with group_of("cubic") as group:
        sizes, peer = [], psutil.Process(group.processes[0].pid)
        group[0].init()
        for goal in (50_000, 1_050_000):
            while group[0].status(digest=False)["step"] < goal:
                time.sleep(0.5)
            sizes.append(peer.memory_info().rss / 1e6)
        return sizes[1], {"a million steps before": sizes[0]}


def _carry(source: socket.socket, target: socket.socket, delay_s: float) -> None:
    chunks: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()

    def deliver() -> None:
        with contextlib.suppress(OSError):
            while item := chunks.get():
                due_s, chunk = item
                time.sleep(max(0, due_s - time.perf_counter()))
                target.sendall(chunk)
            target.shutdown(socket.SHUT_WR)

    threading.Thread(target=deliver, daemon=True).start()
    with contextlib.suppress(OSError):
        while chunk := source.recv(1 << 20):
            chunks.put((time.perf_counter() + delay_s, chunk))
    chunks.put(None)


def _relay(listener: socket.socket, port: int, delay_s: float) -> None:
    while listener.fileno() >= 0:
        with contextlib.suppress(OSError):
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for source, target in (ends, ends[::-1]):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=_carry, args=(source, target, delay_s), daemon=True).start()


def delayed(work: str, delay_s: float) -> Trial:
    """Each peer is reached through a relay that holds every byte for the delay, in each direction."""
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        endpoints = [f"tcp://127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
        group = stack.enter_context(group_of(work, start=False, endpoints=endpoints))
        for rank, listener in enumerate(listeners):
            group.start(rank, bind=(bind := free_endpoint()))
            arguments = listener, int(bind.rpartition(":")[2]), delay_s
            threading.Thread(target=_relay, args=arguments, daemon=True).start()
        group.ready()
        return rate_of(group), {}


@functools.cache
def larger(what: str) -> Path:
    """The MLP with ten times the parameters, or ten times the data."""
    text, job = network_job("mlp").read_text(), Path(SCRATCH.name) / f"{what}.toml"
    if what == "data":
        x, y = (
            np.concatenate([read_idx(path)] * 10)
            for path in (FASHION_TRAIN, idx_labels_beside(FASHION_TRAIN))
        )
        np.savez(job.with_suffix(".npz"), x=x, y=y)
    job.write_text(
        text.replace(str(FASHION_TRAIN), "data.npz")
        if what == "data"
        else text.replace("units = 256", "units = 2576")
    )
    return job


def growth(what: str, in_memory: bool) -> Trial:
    def measure(job: Path) -> float:
        return time_and_memory(*MESH, "run", job, "--steps", 300)[1] if in_memory else ours(job, 500)

    return measure(larger(what)), {"mlp": measure(network_job("mlp"))}


def crowd(work: str, steps: int, peers: int, device: str) -> Trial:
    return ours(work, steps, "--peers", peers, "--shards", 8, "--device", device), {}


ROWS: dict[str, Row] = {
    "fault kill to next step s": partial(fault, False),
    "fault rejoin s": partial(fault, True),
    "cost of upkeep cubic": partial(upkeep, "cubic", 250_000),
    "cost of upkeep mlp": partial(upkeep, "mlp", 8000),
    **{f"cost of CURVE {work}": partial(curve, work) for work in ("cubic", "mlp")},
    **{
        f"delay {ms} ms {work}": partial(delayed, work, ms / 1000)
        for ms in (1, 20)
        for work in ("cubic", "mlp")
    },
    "memory MB after 1,050,000 steps": memory_growth,
    **{
        f"tenfold {what}{' MB' * in_memory}": partial(growth, what, in_memory)
        for what in ("parameters", "data")
        for in_memory in (False, True)
    },
    **{f"peers {count} cnn": partial(crowd, "cnn", 200, count, "cpu") for count in (1, 2, 4, 8)},
    **{f"gpu peers {count} cnn": partial(crowd, "cnn", 1000, count, "cuda") for count in (1, 2, 4, 8)},
}
