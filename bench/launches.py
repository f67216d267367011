"""Where a step's time goes: `python -m bench.launches WORK [DEVICE [SHARDS]]` times each launch of it.

A CPU's launches are timed in their order, so that each finds the caches as a step leaves them. A GPU's are
each repeated in a graph of their own; in a step, those that are independent overlap.
"""

import sys
import time
from collections.abc import Callable, Sequence
from unittest import mock

import numpy as np

from bench.works import network_job
from mesh.kernels.core.backend import Backend
from mesh.kernels.core.manifest import Launch
from mesh.program import Floats
from mesh.views.programs import load_program
from mesh.views.training.trainer import Trainer

_SIZES = ("outer", "inner", "pieces", "m", "n", "k", "width", "height", "channels", "rows")
# A CPU's launches write to these whenever they are run again, but know only their addresses.
_GRADIENTS: list[Floats] = []


def launches_of(program: Trainer, shards: int | None) -> list[Launch]:
    """Those of one peer's step, if it owns `shards` shards, or else all."""
    seen: list[Launch] = []
    bind, total = program.backend.bind, program.job.shards

    def recording(launches: Sequence[Launch]) -> Callable[[], None]:
        run = bind(launches)

        def record_and_run() -> None:
            seen.extend(launches)
            run()

        return record_and_run

    with mock.patch.object(program.backend, "bind", recording):
        # Another number of shards drops the plans, so that they are bound again.
        program.reset(total + 1, 0)
        program.reset(total, 0)
        _GRADIENTS.append(out := np.empty(program.width, np.float32))
        program.compute(0, (0, shards or total), out)
    return seen


def microseconds(backend: Backend, launches: list[Launch], turns: int = 101) -> list[float]:
    """The least of the turns, since a shared machine only adds to them."""
    repeats = 20 if backend.name == "cuda" else 1
    runs, times = [backend.bind([launch] * repeats) for launch in launches], []
    for run in runs * turns:
        started = time.perf_counter()
        run()
        backend.wait()
        times.append(time.perf_counter() - started)
    return list(np.reshape(times, (turns, -1)).min(axis=0) * 1e6 / repeats)


def main(work: str, device: str = "cpu", shards: str | None = None) -> None:
    program = load_program(network_job(work), device, 1)
    assert isinstance(program, Trainer)
    launches = launches_of(program, int(shards) if shards else None)
    times = microseconds(program.backend, launches)
    for launch, us in zip(launches, times, strict=True):
        sizes = " ".join(f"{key}={launch.scalars[key]}" for key in _SIZES if launch.scalars.get(key, 1) != 1)
        print(f"{us:9.1f} us  {launch.variant.name if device == 'cuda' else launch.kernel.name} {sizes}")
    print(f"{sum(times):9.1f} us  in all")


if __name__ == "__main__":
    main(*sys.argv[1:])
