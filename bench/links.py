"""CPU peers on links so slow that the link is the limit: `python -m bench.links [--repeats N] [PEERS...]`.

Each peer has a network namespace, with one cable to a switch in another, and `tc` holds each direction of a
cable to 200 Mbit/s. The namespaces have no names, and end with their processes. Making them needs root.
Gloo does not encrypt, so our daemons have `--insecure`, and otherwise their defaults.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import psutil

from bench.works import ROOT, Row, Trial, output_of
from tests.support.daemons import Group
from tests.support.jobs import noise, write_job

#: The MLP has 7.5 MB of weights.
WIDTHS, BATCH, EXAMPLES, RATE = (784, 1024, 1024, 10), 48, 960, 0.01
WARM_UP_STEPS, TIMED_STEPS = 4, 20
CABLE = "cable"
# The burst holds one of the kernel's 64 KiB packets, which it would otherwise spend the cores on cutting up.
_SHAPER = "root", "tbf", "rate", "200mbit", "burst", "72kb", "latency", "50ms"
_SUBNET, _PATIENCE_S = "10.78.0", 300


class Figures(NamedTuple):
    steps_per_s: float
    #: The mean of the peers, by their interfaces' counters.
    mb_sent_a_step: float


class Host(NamedTuple):
    address: str
    #: The switch's end of its cable.
    port: str
    #: Runs a command there.
    prefix: tuple[str, ...]


@contextlib.contextmanager
def _hosts(count: int) -> Iterator[list[Host]]:
    """Turns the caller's namespace into the switch."""
    if any(interface.isup for interface in psutil.net_if_stats().values()):
        raise RuntimeError("the switch needs a network namespace of its own")
    output_of("ip", "link", "add", "switch", "up", "type", "bridge")
    output_of("ip", "address", "add", f"{_SUBNET}.254/24", "dev", "switch")
    with contextlib.ExitStack() as holders:
        hosts = []
        for rank in range(count):
            command = "unshare", "--net", "sh", "-c", "echo; exec cat"
            holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            if not next(holders.enter_context(holder).stdout or iter(()), None):
                raise RuntimeError("cannot make a network namespace")
            hosts.append(_plug_in(rank, holder.pid))
        yield hosts


def _plug_in(rank: int, pid: int) -> Host:
    host = Host(f"{_SUBNET}.{rank + 1}", f"port{rank}", ("nsenter", f"--target={pid}", "--net"))
    output_of("ip", "link", "add", host.port, "type", "veth", "peer", "name", CABLE, "netns", pid)
    output_of("ip", "link", "set", host.port, "master", "switch", "up")
    output_of("tc", "qdisc", "add", "dev", host.port, *_SHAPER)
    output_of(*host.prefix, "tc", "qdisc", "add", "dev", CABLE, *_SHAPER)
    output_of(*host.prefix, "ip", "address", "add", f"{host.address}/24", "dev", CABLE)
    for device in ("lo", CABLE):
        output_of(*host.prefix, "ip", "link", "set", device, "up")
    return host


def _our_figures(hosts: list[Host], shards: int, folder: Path) -> Figures:
    def reach(goal: int) -> tuple[int, float, float]:
        deadline = time.monotonic() + _PATIENCE_S
        while (step := client.status(digest=False)["step"]) < goal:
            if time.monotonic() > deadline:
                raise RuntimeError(f"the peers are stuck at step {step}:\n{group.log(0)[-3000:]}")
            time.sleep(0.05)
        counters = psutil.net_io_counters(pernic=True)
        return step, time.perf_counter(), fmean(counters[host.port].bytes_recv for host in hosts)

    layers = [part for units in WIDTHS[1:] for part in ({"type": "dense", "units": units}, {"type": "relu"})]
    keys = {"batch": BATCH, "shards": shards, "optimizer": {"type": "sgd", "lr": RATE}}
    job = write_job(folder, layers[:-1], x=noise(1, EXAMPLES, WIDTHS[0]), data={"train": "data.npz"}, **keys)
    endpoints = [f"tcp://{host.address}:7700" for host in hosts]
    group = Group(folder / "group", len(hosts), job, endpoints=endpoints, start=False, insecure=True)
    try:
        for rank, host in enumerate(hosts):
            group.start(rank, prefix=host.prefix)
        group.ready()
        (client := group[0]).init(steps=10**9)
        first = reach(WARM_UP_STEPS)
        last = reach(first[0] + TIMED_STEPS)
    finally:
        with contextlib.redirect_stdout(None):
            group.close()
    steps, seconds, sent = (after - before for before, after in zip(first, last, strict=True))
    return Figures(steps / seconds, sent / steps / 1e6)


def _rival_figures(hosts: list[Host], folder: Path) -> dict[str, Figures]:
    # The allocator's settings are those that our daemons choose for themselves.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
    options: dict[str, Any] = {"cwd": ROOT, "env": env, "stdout": subprocess.PIPE}
    command = sys.executable, "-m", "bench.links_rival", str(folder), str(len(hosts))
    ranks = [subprocess.Popen([*host.prefix, *command, str(k)], **options) for k, host in enumerate(hosts)]
    try:
        outputs = [rank.communicate(timeout=2 * _PATIENCE_S)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    if any(rank.wait() for rank in ranks):
        raise RuntimeError("bench.links_rival has failed")
    return {variant: Figures(*pair) for variant, pair in json.loads(outputs[0].splitlines()[-1]).items()}


def _as_switch(peers: int, shards: int) -> None:
    with _hosts(peers) as hosts, tempfile.TemporaryDirectory(prefix="mesh-bench-") as folder:
        print(json.dumps([_our_figures(hosts, shards, Path(folder)), _rival_figures(hosts, Path(folder))]))


def measure(peers: int) -> tuple[Figures, dict[str, Figures]]:
    """Ours, and DDP's by variant. Unless the peers are a power of two, they share out 8 shards."""
    shards = peers if peers.bit_count() == 1 else max(8, peers)
    inside = f"from bench.links import _as_switch; _as_switch({peers}, {shards})"
    mine, theirs = json.loads(output_of("unshare", "--net", sys.executable, "-c", inside))
    return Figures(*mine), {variant: Figures(*pair) for variant, pair in theirs.items()}


def _row(peers: int, figure: int) -> Trial:
    mine, theirs = measure(peers)
    return mine[figure], {variant: figures[figure] for variant, figures in theirs.items()}


ROWS: dict[str, Row] = {
    f"links of 200 Mbit/s, {name}{unit} / DDP": partial(_row, peers, figure)
    for peers, name in ((4, "4 peers"), (8, "8 peers"), (3, "3 peers with 8 shards"))
    for figure, unit in enumerate(("", ", MB a peer sends a step"))
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", type=int, default=[4, 8, 3])
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    for peers in arguments.peers:
        if peers < 2 or BATCH % peers:
            parser.error(f"DDP cannot divide a batch of {BATCH} evenly among {peers} peers, or needs two")
    print("| peers | who | steps/s | MB a peer sends a step | ours / its speed |\n" + "| --- " * 5 + "|")
    for peers in arguments.peers * arguments.repeats:
        mine, theirs = measure(peers)
        for who, (rate, sent) in {"ours": mine, **theirs}.items():
            print(f"| {peers} | {who} | {rate:.3f} | {sent:.2f} | {mine[0] / rate:.2f} |", flush=True)


if __name__ == "__main__":
    main()
