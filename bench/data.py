"""What it costs to read tables and pictures, and to gather and augment a batch."""

import logging
import os
import shutil
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from bench.launches import launches_of, microseconds
from bench.works import ROOT, SCRATCH, Row, Trial
from mesh.views.data.datasets import load_data
from mesh.views.programs import load_program
from mesh.views.spec.job import DataSpec
from mesh.views.training.trainer import Trainer

_PICTURES = 10_000
_OWN_CACHE = mock.patch.dict(os.environ, XDG_CACHE_HOME=str(Path(SCRATCH.name, "cache")))


def seconds(work: Callable[[], object]) -> float:
    logging.getLogger("mesh.data").setLevel(logging.ERROR)
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def table(rows: int, columns: int) -> Trial:
    """A fifth of the columns are categories, and a twentieth of the numbers are gaps."""
    import pandas

    random, path = np.random.default_rng(0), Path(SCRATCH.name, "table.csv")
    numbers = np.where(
        random.random((columns, rows)) < 0.05, np.nan, random.normal(size=(columns, rows)).round(4)
    )
    cells = {
        f"c{i}": x if i % 5 else random.choice(["red", "green", "blue"], rows) for i, x in enumerate(numbers)
    }
    pandas.DataFrame(cells | {"y": np.arange(rows) % 2}).to_csv(path, index=False)
    size, spec = path.stat().st_size / 1e6, DataSpec(path.name, label="y", standardize=True)
    mine = seconds(lambda: load_data(spec, path.parent, True))
    return size / mine, {"pandas.read_csv alone": size / seconds(lambda: pandas.read_csv(path))}


@cache
def resnet_job() -> Path:
    """The example's, on pictures of noise."""
    folder = Path(SCRATCH.name, "fashion/train")
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(_PICTURES, 28, 28))):
        (path := folder / str(number % 10) / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    text = (ROOT / "examples/fashion_resnet.toml").read_text().replace('test = "fashion/test"\n', "")
    (job := Path(SCRATCH.name, "resnet.toml")).write_text(text)
    return job


def pictures(is_cached: bool) -> Trial:
    load = partial(load_data, DataSpec("fashion/train", standardize=True), resnet_job().parent, True)
    with _OWN_CACHE:
        shutil.rmtree(os.environ["XDG_CACHE_HOME"], ignore_errors=True)
        return _PICTURES / [seconds(load) for _ in range(1 + is_cached)][-1], {}


def batch_share(device: str) -> Trial:
    with _OWN_CACHE:
        program = load_program(resnet_job(), device)
    assert isinstance(program, Trainer)
    launches = launches_of(program, None)
    times = np.array(microseconds(program.backend, launches, 5 if device == "cpu" else 101))
    is_loading = [launch.kernel.name.startswith(("batches.gather", "augmentation.")) for launch in launches]
    assert sum(is_loading) >= 4
    return 100 * float(times[is_loading].sum() / times.sum()), {}


ROWS: dict[str, Row] = {
    **{
        f"data table {rows} x {columns}, MB/s": partial(table, rows, columns)
        for rows, columns in ((100_000, 20), (1_000_000, 20), (100, 2000), (100, 20_000))
    },
    "data pictures, first start, pictures/s": partial(pictures, False),
    "data pictures, cached, pictures/s": partial(pictures, True),
    "data gathering and augmenting, % of a step": partial(batch_share, "cpu"),
    "gpu gathering and augmenting, % of a step": partial(batch_share, "cuda"),
}
