"""Write Fashion-MNIST out as PNG files, a folder for each class: python fashion_pictures.py FOLDER [COUNT]

The data (Zalando Research, MIT licence) is where Debian and Ubuntu put it:
apt-get install dataset-fashion-mnist
"""

import sys
from pathlib import Path

from PIL import Image

from mesh.views.arrays import read_idx

SOURCE = Path("/usr/share/datasets/fashion-mnist")
CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]

most = int(sys.argv[2]) if len(sys.argv) > 2 else None
for part, prefix in (("train", "train"), ("test", "t10k")):
    images = read_idx(SOURCE / f"{prefix}-images-idx3-ubyte.gz")[:most]
    labels = read_idx(SOURCE / f"{prefix}-labels-idx1-ubyte.gz")[:most]
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        folder = Path(sys.argv[1], part, CLASSES[label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[:, :, 0]).save(folder / f"{number:05}.png")
