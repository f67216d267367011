"""Make the data for denoiser.toml, or draw what a run of it does. The picture needs Pillow."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from mesh.kernels.common.counter import uniform
from mesh.views.data.arrays import read_idx

FASHION = Path("/usr/share/datasets/fashion-mnist")
SHOWN, ZOOM = 12, 3


def prepare(folder):
    """The noise comes from a counter, so that the files are the same everywhere."""
    for key, (name, source, count) in enumerate([("train", "train", 10_000), ("test", "t10k", 1000)], 1):
        clean = read_idx(FASHION / f"{source}-images-idx3-ubyte.gz")[:count] / np.float32(255)
        noise = uniform(key, clean.size, 0.5).reshape(clean.shape)
        np.savez(folder / f"denoiser_{name}.npz", x=clean + noise, y=clean)


def picture(folder, run, out):
    """Noisy pictures on top, the model's below them, and the clean ones at the bottom."""
    from PIL import Image

    test = folder / "denoiser_test.npz"
    with tempfile.TemporaryDirectory() as scratch:
        outputs = Path(scratch) / "outputs.npy"
        if subprocess.call([sys.executable, "-m", "mesh", "predict", run, test, "--out", outputs]):
            sys.exit(1)
        denoised = np.load(outputs)
    with np.load(test) as data:
        rows = [np.hstack(images[:SHOWN].reshape(-1, 28, 28)) for images in (data["x"], denoised, data["y"])]
    Image.fromarray((np.vstack(rows).clip(0, 1) * 255).astype(np.uint8).repeat(ZOOM, 0).repeat(ZOOM, 1)).save(
        out
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent, help="where the data lies")
    commands = parser.add_subparsers(required=True)
    commands.add_parser("prepare").set_defaults(command=prepare)
    drawing = commands.add_parser("picture")
    drawing.add_argument("run", help="the --out of mesh run")
    drawing.add_argument("out", help="a .png file")
    drawing.set_defaults(command=picture)
    arguments = vars(parser.parse_args())
    arguments.pop("command")(**arguments)
