"""Run us and each rival in turn on the same work: `python -m bench [--repeats N] [PATTERN...]`.

Prints a table of medians, spreads and ratios. The ratio is to the rival's best variant.
"""

import argparse
import importlib
import json
import statistics
import sys
from functools import partial
from pathlib import Path

from bench import data, elastic, large, links, service
from bench.works import ROOT, SCRATCH, TEXT, Row, Trial, dismiss_rivals, ours, output_of, ranks
from mesh.kernels import DeviceError
from mesh.kernels.devices import open_backend

SIZES = ((256, 784, 256), (512, 512, 512), (1024, 1024, 1024), (2048, 2048, 2048), (4096, 4096, 4096))


def versus(work: str, steps: int, options: str, world: int, device: str = "cpu") -> Row:
    return lambda: (
        ours(work, steps, *options.split()),
        ranks("bench.rival", world, work, device, 2 if device == "cpu" else 0.5),
    )


def kernel(name: str, *arguments: object) -> Row:
    return lambda: getattr(importlib.import_module("bench.kernels"), name)(*arguments)


def mpi() -> dict[str, float]:
    mpiexec = Path(sys.executable).with_name("mpiexec")
    return dict(json.loads(output_of(mpiexec, "-n", 2, sys.executable, "-m", "bench.bare", "mpi")))


def mlp_loop(shards: int) -> Trial:
    return ours(ROOT / "bench/scripts/mlp.py", 2000, "--shards", shards), ranks(
        "bench.rival", 2, "mlp", "cpu", 2
    )


def lora(shards: int, steps: int = 30) -> Trial:
    (text := Path(SCRATCH.name, "lora.txt")).write_bytes(TEXT)
    figure = text.with_name("figure")
    ours(ROOT / "bench/scripts/lora.py", steps + 2, "--shards", shards, "--", text, steps, figure)
    return float(figure.read_text()), ranks("bench.lora", 2, text, steps)


def exact(work: str, device: str, figure: str, precision: str = "fp32", rival: str = "float32") -> Trial:
    """Each side has a process of its own, and ResNet tries both layouts."""
    layouts = ("contiguous_format", "channels_last")[: 1 + (work == "resnet")]
    mine, theirs = (
        {
            f"eager {mode}, {layout}": json.loads(
                output_of(sys.executable, "-m", "bench.exact", work, device, mode, layout)
            )[figure]
            for layout in (layouts if figure == "rate" else layouts[:1])
        }
        for mode in (precision, rival)
    )
    return max(mine.values()), theirs


def gpt2(shards: int, steps: int) -> Trial:
    figures = json.loads(output_of(sys.executable, "-m", "bench.gpt2", shards, steps))
    return figures.pop("join"), figures


def gpt2_pair(first: int = 8, steps: int = 30) -> Trial:
    figure, options = Path(SCRATCH.name, "figure"), ("--peers", 2, "--device", "cuda", "--link", "nccl")
    ours(ROOT / "bench/scripts/gpt2.py", first + steps + 1, *options, "--", first, steps, figure)
    return float(figure.read_text()), ranks("bench.nccl", 2, steps)


#: Figures are steps a second, unless the name gives another unit.
ROWS: dict[str, Row] = {
    "cpu cubic pair / DDP": versus("cubic", 60_000, "", 2),
    "cpu cubic pair / bare pyzmq": lambda: (ours("cubic", 60_000), ranks("bench.bare", 2, "zmq")),
    "cpu cubic pair shm / mpi4py": lambda: (ours("cubic", 10**7, "--link", "shm"), mpi()),
    "cpu mlp pair / DDP": versus("mlp", 2000, "", 2),
    "cpu mlp pair / one process": versus("mlp", 2000, "", 1),
    "cpu mlp pair shm / one process": versus("mlp", 2000, "--link shm", 1),
    "cpu mlp one peer / one process": versus("mlp", 2000, "--peers 1", 1),
    "cpu cnn pair / DDP": versus("cnn", 250, "", 2),
    "cpu cnn pair / one process": versus("cnn", 250, "", 1),
    "cpu PyTorch mlp pair / DDP": lambda: (ours("torch", 1000), ranks("bench.rival", 2, "mlp", "cpu", 2)),
    "cpu PyTorch mlp pair, 2 shards / DDP": lambda: (
        ours("torch", 1000, "--shards", 2),
        ranks("bench.rival", 2, "mlp", "cpu", 2),
    ),
    "cpu loop mlp pair / DDP": partial(mlp_loop, 4),
    "cpu loop mlp pair, 2 shards / DDP": partial(mlp_loop, 2),
    "cpu loop lora pair / DDP": partial(lora, 4),
    "cpu loop lora pair, 2 shards / DDP": partial(lora, 2),
    **{
        f"{machine} exact {work} {unit}": partial(exact, work, device, figure)
        for machine, device in (("cpu", "cpu"), ("gpu", "cuda"))
        for work in ("gpt2", "resnet")
        for figure, unit in (("rate", "steps/s"), ("memory", "MB"))
    },
    **{
        f"{machine} fixed16 exact {work} / {rival}": partial(exact, work, device, "rate", "fixed16", rival)
        for machine, device, rivals in (("cpu", "cpu", ["float32"]), ("gpu", "cuda", ["float32", "TF32"]))
        for work in ("gpt2", "resnet")
        for rival in rivals
    },
    "cpu fixed16 product 1024 GFLOP/s": kernel("fixed16_product", "cpu", 1024),
    "gpu fixed16 product 4096 GFLOP/s": kernel("fixed16_product", "cuda", 4096),
    "cpu gpt one peer / one process": versus("gpt", 60, "--peers 1", 1),
    **{f"cpu product {size} GFLOP/s": kernel("product", "cpu", *size) for size in SIZES},
    "cpu start-up s / torchrun": partial(service.start_up, 0),
    "cpu start-up MB a peer / torchrun": partial(service.start_up, 1),
    "gpu cubic one peer": lambda: (ours("cubic", 10**7, "--device", "cuda", "--peers", 1), {}),
    "gpu cubic with cpu shm": lambda: (ours("cubic", 10**6, "--device", "cuda,cpu", "--link", "shm"), {}),
    "gpu mlp one peer": versus("mlp", 60_000, "--peers 1 --device cuda", 1, "cuda"),
    "gpu cnn one peer": versus("cnn", 20_000, "--peers 1 --device cuda", 1, "cuda"),
    "gpu gpt one peer": versus("gpt", 5000, "--peers 1 --device cuda", 1, "cuda"),
    # Long enough to hold one checkpoint, of which this state has one in 150 s.
    "gpu loop gpt2, 1 shard, tokens/s": partial(gpt2, 1, 4400),
    "gpu loop gpt2, 4 shards, tokens/s": partial(gpt2, 4, 1200),
    "gpu loop gpt2 pair nccl / DDP, tokens/s": gpt2_pair,
    "gpu mlp pair / DDP": versus("mlp", 2000, "--device cuda", 2, "cuda"),
    "gpu mlp pair shm": lambda: (ours("mlp", 2000, "--device", "cuda", "--link", "shm"), {}),
    **{f"gpu product {size} GFLOP/s": kernel("product", "cuda", *size) for size in SIZES},
    "gpu product 4096 / tensor cores GFLOP/s": kernel("tensor_cores"),
    "gpu cross-entropy forward calls/s": kernel("loss", False),
    "gpu cross-entropy both calls/s": kernel("loss", True),
    "gpu cross-entropy both / copy": kernel("loss", True, True),
    "gpu sampler draws/s": kernel("sample"),
    **data.ROWS,
    **elastic.ROWS,
    **large.ROWS,
    **links.ROWS,
    **service.ROWS,
}


def summary(values: list[float]) -> str:
    """The median, and half the range as a share of it."""
    median = statistics.median(values)
    return f"{float(f'{median:.3g}'):,.10g} ±{(max(values) - min(values)) / 2 / median:.0%}"


def report(name: str, trials: list[Trial]) -> None:
    mine, rivals = [own for own, _ in trials], {key: [t[1][key] for t in trials] for key in trials[0][1]}
    cells = [name, summary(mine), "", ""]
    if rivals:
        best = max(rivals, key=lambda key: statistics.median(rivals[key]))
        cells[2] = "; ".join(f"{summary(values)} {key}" for key, values in rivals.items())
        cells[3] = f"{statistics.median(mine) / statistics.median(rivals[best]):.2f}"
    print("|", " | ".join(cells), "|", flush=True)


def has_gpu() -> bool:
    try:
        return bool(open_backend("cuda"))
    except DeviceError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Rows: " + "; ".join(ROWS))
    parser.add_argument("patterns", nargs="*", default=[""], help="run the rows whose names start like this")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    names = dict.fromkeys(name for start in arguments.patterns for name in ROWS if name.startswith(start))
    print("| work | ours | compared with | ratio |\n| --- | --- | --- | --- |")
    failed = False
    for name in names:
        if name.startswith("gpu") and not has_gpu():
            continue
        try:
            report(name, [ROWS[name]() for _ in range(arguments.repeats)])
        except (RuntimeError, OSError, ImportError) as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed = True
        dismiss_rivals()
    sys.exit(failed)


if __name__ == "__main__":
    main()
