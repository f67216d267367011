"""Where a step's time goes: `python -m bench.launches WORK [DEVICE [SHARDS]]` times each launch of it.

A CPU's launches are timed in their order, so that each finds the caches as a step leaves them. A GPU's are
each repeated in a graph of their own; in a step, those that are independent overlap.
"""

import sys
import time

import numpy as np

from bench.works import job_of
from mesh.views.programs import load_program

_SIZES = ("outer", "inner", "pieces", "m", "n", "k", "width", "height", "channels", "rows")


def launches_of(program, shards):
    """Those of one peer's step, if it owns `shards` shards."""
    backend, seen, bind = program.backend, [], program.backend.bind

    def recording(launches):
        run = bind(launches)
        return lambda: (seen.extend(launches), run())

    backend.bind, gradients = recording, np.empty(program.width, np.float32)
    program.reset(program.job.shards + 1, 0)
    program.reset(program.job.shards, 0)
    program.compute(0, (0, shards), gradients)
    backend.bind = bind
    return seen


def microseconds(backend, launches, turns=101):
    """The least of the turns, since a shared machine only adds to them."""
    repeats = 20 if backend.name == "cuda" else 1
    runs, times = [backend.bind([launch] * repeats) for launch in launches], []
    for run in runs * turns:
        started = time.perf_counter()
        run()
        backend.wait()
        times.append(time.perf_counter() - started)
    return np.reshape(times, (turns, -1)).min(axis=0) * 1e6 / repeats


def main(work, device="cpu", shards=None):
    program = load_program(job_of(work), device, 1)
    launches = launches_of(program, int(shards or program.job.shards))
    times = microseconds(program.backend, launches)
    for launch, us in zip(launches, times, strict=True):
        sizes = " ".join(f"{key}={launch.scalars[key]}" for key in _SIZES if launch.scalars.get(key, 1) != 1)
        print(f"{us:9.1f} us  {launch.variant.name if device == 'cuda' else launch.kernel.name} {sizes}")
    print(f"{times.sum():9.1f} us  in all")


if __name__ == "__main__":
    main(*sys.argv[1:])
