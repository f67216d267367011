"""Job files and array files, as people save them."""

import gzip
import io
import re
import struct
import zipfile

import numpy as np
import pytest

from mesh.errors import MeshError
from mesh.views.data.datasets import load_data
from mesh.views.data.inputs import read_inputs
from mesh.views.programs import load_program
from mesh.views.spec.job import DataSpec, read_job
from mesh.views.spec.overrides import override
from tests.support.jobs import write_job


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_idx_files(tmp_path, suffix, pack):
    images, spec = tmp_path / f"a-images-idx3-ubyte{suffix}", DataSpec(f"a-images-idx3-ubyte{suffix}")
    images.write_bytes(pack(struct.pack(">4I", 0x803, 2, 2, 3) + bytes(range(12))))
    (tmp_path / f"a-labels-idx1-ubyte{suffix}").write_bytes(pack(struct.pack(">2I2B", 0x801, 2, 7, 1)))
    data = load_data(spec, tmp_path, True)
    assert data.features.shape == (2, 3, 1) and data.train.y.tolist() == [[7], [1]]
    assert data.train.x.tolist() == np.arange(12).reshape(2, 6).tolist()
    images.write_bytes(pack(struct.pack(">4I", 0x803, 2**31, 2**31, 3)))
    with pytest.raises(MeshError, match="its header promises"):
        load_data(spec, tmp_path, True)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": [[1.0]]}, "has no array 'y'"),
        ({"x": [[1.0], [np.inf]], "y": [0, 1]}, "row 1, column 0"),
        ({"x": [[1.0]], "y": [0, 1]}, "1 examples, but labels of shape"),
        ({"x": [[1.0]], "y": [0.5]}, "not whole numbers"),
        ({"x": np.array([{}], object), "y": [0]}, "cannot read"),
        ({"x": np.zeros((0, 3)), "y": []}, "no examples"),
    ],
)
def test_bad_arrays(tmp_path, arrays, cause):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(MeshError, match=cause):
        load_data(DataSpec("data.npz"), tmp_path, True)


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("batch", "bacth", "unknown key 'bacth'; did you mean 'batch'"),
        ("batch = 32", "batch = 0", "batch must be at least 1"),
        ("batch = 32", 'batch = "32"', "batch must be a whole number"),
        ("batch = 32", "batch =", "not a TOML file"),
        ("units = 40", "unit = 40", "model.layers[0].unit'; did you mean 'units'"),
        ('"relu"', '"rellu"', "model.layers[1].type cannot be 'rellu'; did you mean 'relu'"),
        ("units = 3", "units = 2", "gives shape (2,), but labels go from 0 to 2"),
        ("cross_entropy", "crossentropy", "did you mean 'cross_entropy'"),
        ("seed = 1", "optimizer = { lr = -1 }", "optimizer.lr must be at least 0"),
        ("seed = 1", "optimizer = { lr = nan }", "optimizer.lr must be finite"),
        ("seed = 1", "seed = " + "[" * 5000, "not a TOML file"),
        ("seed = 1", "#" * (1 << 20), "at most 1048576 bytes"),
        ('train = "data.npz"', 'train = "gone.npz"', "gone.npz: No such file"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_job_file(tmp_path, right, wrong, cause):
    job = write_job(tmp_path)
    job.write_text(job.read_text().replace(right, wrong))
    with pytest.raises(MeshError, match=re.escape(cause)):
        load_program(job, "cpu")


def npy(shape="(2, 2)", descr="'<f4'"):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}".encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + bytes(16)


def npz(member, **changes):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("x.npy", member)
        for field, value in changes.items():
            setattr(archive.getinfo("x.npy"), field, value)
    return buffer.getvalue()


BROKEN_ARRAYS = {
    "a huge shape": npy(f"({2**64}, 2)"),
    "a huge product": npy(f"({2**62}, {2**62})"),
    "an open bracket": npy("((2, 2"),
    "a shape of truth values": npy("(True, True)"),
    "a type that is an empty tuple": npy(descr="()"),
    "a long header": npy("(2," + " " * 20_000 + "2)"),
    "a password": npz(npy(), flag_bits=1),
    "an unknown packing": npz(npy(), compress_type=9),
    "bad LZMA": npz(bytes(99), compress_type=zipfile.ZIP_LZMA),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", BROKEN_ARRAYS)
def test_a_broken_array_file_gets_one_line_with_its_name(tmp_path, fault):
    raw = BROKEN_ARRAYS[fault]
    (tmp_path / "bad.npz").write_bytes(raw if raw.startswith(b"PK") else npz(raw))
    (tmp_path / "bad.npy").write_bytes(raw)
    for spec in (DataSpec("bad.npz"), DataSpec("bad.npy"), DataSpec("bad.npy", context=1, vocabulary=2)):
        with pytest.raises(MeshError, match=re.escape(spec.train)) as refusal:
            load_data(spec, tmp_path, True)
        assert "\n" not in str(refusal.value)


def test_a_keras_file_gives_each_set_its_arrays(tmp_path):
    np.savez(
        tmp_path / "k.npz",
        x_train=[[1], [2]],
        y_train=[0, 1],
        X_test=[[3]],
        y_test=[1],
        x_val=[[4]],
        y_val=[0],
    )
    data = load_data(DataSpec("k.npz", "k.npz", validation="k.npz"), tmp_path, True)
    assert [part.x.tolist() for part in data.sets] == [[[1], [2]], [[4]], [[3]]]
    assert read_inputs(tmp_path / "k.npz", data.features).tolist() == [[3]]


def test_an_array_that_float32_blurs_gets_a_warning(tmp_path, caplog):
    np.savez(
        tmp_path / "data.npz", x=np.stack([np.arange(30.0), 1.7e9 + np.arange(30)], 1), y=np.arange(30) % 2
    )
    load_data(DataSpec("data.npz"), tmp_path, True)
    assert "column 1 (from 0): float32 blurs" in caplog.text


@pytest.mark.parametrize(
    ("dtype", "vocabulary"),
    [("<u2", 65), ("<u2", 256), ("<u2", 50257), ("<u4", 65), ("<u4", 128256), ("<i8", 50257)],
)
def test_a_bin_file_holds_token_ids(tmp_path, dtype, vocabulary):
    ids = np.random.default_rng(0).integers(vocabulary, size=2000)
    ids.astype(dtype).tofile(tmp_path / "ids.bin")
    data = load_data(DataSpec("ids.bin", context=8, vocabulary=vocabulary, validation=0.2), tmp_path, True)
    assert [part.tokens.tolist() for part in data.sets] == [
        part.tolist() for part in np.split(ids, [1400, 1800])
    ]
    ids[7] = 65535 if dtype == "<u2" else 200_000
    ids.astype(dtype).tofile(tmp_path / "stray.bin")
    with pytest.raises(MeshError, match=f"token 7 is {ids[7]}"):
        load_data(DataSpec("stray.bin", context=8, vocabulary=vocabulary), tmp_path, True)


def test_ids_are_never_read_as_text_and_text_may_be_named_bin(tmp_path):
    for name, cause in (("ids.bin", "data.vocabulary must say"), ("ids.dat", "not text in UTF-8")):
        (np.arange(200) % 65).astype("<u2").tofile(tmp_path / name)
        with pytest.raises(MeshError, match=cause):
            load_data(DataSpec(name, context=8), tmp_path, True)
    (tmp_path / "text.bin").write_text("plain words " * 20)
    assert load_data(DataSpec("text.bin", context=8), tmp_path, True).features.tokens == "bytes"


def test_set_overrides_keys_with_toml_values_or_text(tmp_path):
    path = write_job(tmp_path, steps=9)
    settings = [
        "optimizer.lr=.01",
        "optimizer.type = sgd",
        "model.layers[0].units=7",
        "model.layers.2.bias=False",
    ]
    job = read_job(path, override(path, path.read_bytes(), [*settings, "epochs=2", "data.test=a=b.npz"]))
    assert (job.optimizer.lr, job.optimizer.type, job.steps, job.epochs) == (0.01, "sgd", None, 2)
    assert (job.model.layers[0]["units"], job.model.layers[2]["bias"], job.data.test) == (7, False, "a=b.npz")
    for setting, cause in [
        ("optimizer.rl=1", "unknown key 'optimizer.rl'"),
        ("seed", "takes KEY=VALUE"),
        ("model.layers[3].units=1", "nothing at '3'"),
        ("seed.x=1", "nothing at 'x'"),
        ("seed=1\nbatch=2", "seed must be a whole number"),
    ]:
        with pytest.raises(MeshError, match=re.escape(cause)):
            read_job(path, override(path, path.read_bytes(), [setting]))
