"""The least that a round can cost: `python -m bench.bare zmq RANK WORLD PORT`, or `mpi` under mpiexec."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

#: What one round does, our rank, and how many rounds to time.
Round = tuple[Callable[[], object], int, int]


def zmq_round(rank: int, _world: int, port: int) -> Round:
    """Five floats each way over loopback TCP, polled."""
    import zmq

    if len(cores := sorted(os.sched_getaffinity(0))) == 2:
        os.sched_setaffinity(0, [cores[rank]])
    socket: Any = zmq.Context.instance().socket(zmq.DEALER)
    sums = bytes(20)
    (socket.connect if rank else socket.bind)(f"tcp://127.0.0.1:{port}")

    def trade() -> None:
        socket.send(sums)
        while not socket.get(zmq.EVENTS) & 1:
            os.sched_yield()
        socket.recv()

    return trade, rank, 40_000


def mpi_round() -> Round:
    from mpi4py import MPI

    sums, total, world = np.ones(5, np.float32), np.empty(5, np.float32), MPI.COMM_WORLD
    return lambda: world.Allreduce(sums, total), world.rank, 500_000


if __name__ == "__main__":
    trade, rank, count = zmq_round(*map(int, sys.argv[2:])) if sys.argv[1] == "zmq" else mpi_round()
    for _ in sys.stdin if sys.argv[1] == "zmq" else ["once"]:
        for rounds in (1000, count):
            started = time.perf_counter()
            for _ in range(rounds):
                trade()
        if rank == 0 or sys.argv[1] == "zmq":
            print(json.dumps({"bare": count / (time.perf_counter() - started)}), flush=True)
    time.sleep(0.1)
