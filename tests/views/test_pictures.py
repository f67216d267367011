"""Folders of pictures, and their augmentation."""

import os

import numpy as np
import pytest
from PIL import ExifTags, Image

from mesh.errors import MeshError
from mesh.kernels.basic.augmentation import augment, augment_on_host
from mesh.kernels.core.backend import download
from mesh.peers.fingerprint import first_difference
from mesh.views.data import pictures
from mesh.views.data.datasets import load_data
from mesh.views.data.inputs import read_inputs
from mesh.views.programs import load_program
from mesh.views.spec.job import DataSpec
from tests.support.emulator import EmulatedBackend
from tests.support.jobs import noise, train_alone, undisturbed, write_job

GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], axis=2)
AUGMENT = [{"type": "flip"}, {"type": "crop", "pad": 2}]
LAYERS = [{"type": "conv", "filters": 4}, {"type": "global_avg_pool"}, {"type": "dense", "units": 3}]


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def load(folder, **keys):
    return load_data(DataSpec("set", **keys), folder, True)


def test_each_format_mode_and_orientation_gives_the_same_pixels(tmp_path):
    (turned := Image.Exif())[ExifTags.Base.Orientation] = 6
    for name, pixels, options in [
        ("a.png", COLOUR, {}),
        ("b.BMP", COLOUR, {}),
        ("c.tif", COLOUR, {}),
        ("d.webp", COLOUR, {"lossless": True}),
        ("deeper/e.png", np.rot90(COLOUR), {"exif": turned}),
        ("f.webp", np.rot90(COLOUR), {"exif": turned, "lossless": True}),
        ("g.gif", Image.fromarray(COLOUR).quantize(), {}),
    ]:
        save(tmp_path / "set/colour" / name, pixels, **options)
    save(tmp_path / "set/grey/a.png", GREY)
    save(tmp_path / "set/grey/b.png", GREY.astype(np.uint16) * 257)
    save(tmp_path / "set/grey/ink.png", np.dstack([np.zeros_like(COLOUR), 255 - GREY]))
    for clutter in (".DS_Store", "grey/._a.png", "grey/Thumbs.db", "__MACOSX/grey/a.png", "notes.txt"):
        (path := tmp_path / "set" / clutter).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("no picture")
    data = load(tmp_path)
    assert (data.features.shape, data.features.classes) == ((4, 6, 3), ("colour", "grey"))
    assert data.train.x.tolist() == [COLOUR.ravel().tolist()] * 7 + [GREY.repeat(3).tolist()] * 3
    assert data.train.y.ravel().tolist() == [0] * 7 + [1] * 3
    assert (read_inputs(tmp_path / "set/grey/b.png", data.features) == data.train.x[-1]).all()


def test_mixed_sizes_are_cropped_about_their_centres(tmp_path):
    (turned := Image.Exif())[ExifTags.Base.Orientation] = 6
    halves = np.repeat([[40], [200]], 16, axis=0).repeat(32, axis=1).astype(np.uint8)
    save(tmp_path / "set/a/wide.png", np.pad(halves, ((0, 0), (20, 20))))
    save(tmp_path / "set/a/large.jpg", np.rot90(halves.repeat(3, 0).repeat(3, 1)), exif=turned)
    save(tmp_path / "set/b/small.png", halves[::2, ::2])
    for size, side in (((), 32), ((8, 8), 8)):
        data = load(tmp_path, size=size)
        assert data.features.shape == (side, side, 1)
        corners = data.train.x.reshape(3, side, side)[:, [0, -1]][:, :, [1, -2]].astype(int)
        assert np.abs(corners - [[40], [200]]).max() <= 2


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a/1.png", "2.png"], "2.png is in no class's folder"),
        (["train/a/1.png", "test/a/1.png"], "has test, train, which are not classes"),
        (["a/1.png", "a/2.heic"], "2.heic: save such pictures as JPEG or PNG"),
        (["a/1.png", "a/cut.png"], "cannot read .*cut.png"),
        (["a/1.txt"], "holds no pictures"),
    ],
)
def test_a_bad_folder_is_refused_by_name(tmp_path, names, cause):
    for name in names:
        save(path := tmp_path / "set" / name, COLOUR, format="PNG")
        os.truncate(path, 50 if "cut" in name else path.stat().st_size)
    with pytest.raises(MeshError, match=cause):
        load(tmp_path)


def test_a_large_set_is_decoded_once_and_mapped_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for number in range(6):
        save(tmp_path / f"set/{number % 2}/{number}.png", GREY + number)
    in_memory = load(tmp_path, validation=0.34)
    monkeypatch.setattr(pictures, "_LEAST_CACHED_BYTES", 0)
    monkeypatch.setattr(pictures, "_LEAST_CACHED_OUTLINES", 0)
    assert load(tmp_path, validation=0.34).digest() == in_memory.digest()
    with monkeypatch.context() as undecoded:
        undecoded.delattr(pictures.PictureSource, "_open")
        mapped = load(tmp_path, validation=0.34)
    assert isinstance(mapped.train.x, np.memmap) and (mapped.validation.x == in_memory.validation.x).all()
    save(tmp_path / "set/0/0.png", np.zeros_like(GREY))
    assert not load(tmp_path).train.x[0].any() and len(list(tmp_path.glob("cache/**/*.u8"))) == 2


def test_peers_compare_the_decoded_pixels_and_not_the_files(tmp_path):
    fingerprints = []
    for name, pixels in (("a.png", GREY), ("a.bmp", GREY), ("a.png", GREY ^ (GREY == 10))):
        folder = tmp_path / str(len(fingerprints))
        save(folder / "set/0" / name, pixels)
        fingerprints.append(load_program(write_job(folder, LAYERS, data={"train": "set"}), "cpu").fingerprint)
    assert fingerprints[0] == fingerprints[1] and first_difference(*fingerprints[1:]).startswith(
        "data differs"
    )


def augmented(backend, x, stream, pad):
    out, cursor = backend.zeros(x.shape), backend.upload(np.array([9, 5, len(x), 77], np.int64))
    backend.bind([augment(backend.upload(x), cursor, out, *x.shape, stream, pad)])()
    return download(backend, out)


@pytest.mark.parametrize("pad", [0, 1, 9])
def test_flips_and_crops_are_the_same_everywhere(backend, pad):
    x = noise(1, 37, 5, 7, 3)
    expected = augment_on_host(x, 77, 5, 1, pad).tobytes()
    assert augmented(backend, x, 1, pad).tobytes() == expected != x.tobytes()
    if backend.name == "cpu":
        assert augmented(EmulatedBackend(), x, 1, pad).tobytes() == expected


def test_every_flip_and_every_crop_is_about_as_likely():
    image = noise(1, 1, 3, 4, 2)
    framed = np.pad(image[0], ((1, 1), (1, 1), (0, 0)))
    crops = [framed[top : top + 3, left : left + 4] for top in range(3) for left in range(3)]
    for pad, choices in ((0, [image[0], image[0, :, ::-1]]), (1, crops)):
        drawn = augment_on_host(image.repeat(3600, axis=0), 1, 0, 0, pad)
        counts = np.array([(drawn == choice).all(axis=(1, 2, 3)).sum() for choice in choices])
        assert counts.sum() == 3600 and np.abs(counts * len(choices) / 3600 - 1).max() < 0.15


def test_augmented_training_has_one_result_and_evaluation_is_not_augmented(tmp_path, device):
    x, data = noise(1, 130, 5, 7, 3), {"train": "data.npz", "test": "data.npz"}
    plain = write_job(tmp_path / "plain", LAYERS, x=x, data=data)
    job = write_job(tmp_path, LAYERS, x=x, data=data | {"augment": AUGMENT})
    assert (
        undisturbed(job, 7, device=device)
        == "678c205ef808629f76cdce699aabc7e0cab52692e4f0f868f7bd8227ef00b539"
        != undisturbed(plain, 7)
    )
    replica = train_alone(job, 0, device=device)
    assert replica.program.serving.evaluate() == train_alone(plain, 0).program.serving.evaluate()
    for _ in range(7):
        replica.apply({node: replica.compute(node) for node in ((0, 3), (3, 5))})
    assert replica.snapshot().digest.hex() == undisturbed(job, 7)


def test_a_branch_that_nothing_takes_is_refused(tmp_path):
    layers = [LAYERS[0], LAYERS[0] | {"from": "input"}, *LAYERS[1:]]
    with pytest.raises(MeshError, match=r"model.layers\[0\] \(conv\): nothing takes its output"):
        load_program(write_job(tmp_path, layers, x=noise(1, 130, 5, 7, 3)), "cpu")
