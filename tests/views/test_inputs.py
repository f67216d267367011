"""Job files and data files, as people save them."""

import gzip
import io
import re
import signal
import struct
import zipfile

import numpy as np
import psutil
import pytest

from mesh.errors import MeshError
from mesh.views.data.arrays import usable_memory
from mesh.views.data.datasets import load_data
from mesh.views.data.inputs import read_inputs
from mesh.views.programs import load_program
from mesh.views.spec.job import DataSpec
from tests.support.daemons import eventually
from tests.support.jobs import write_job

CLEAN = "width,height,kind\n1.5,2,cat\n-3,4e1,dog\n5,6,cat\n7,8.25,dog\n"
X, Y = [[1.5, 2], [-3, 40], [5, 6], [7, 8.25]], [[0], [1], [0], [1]]
tables = pytest.mark.needs("duckdb")


def load_table(folder, text, name="data.csv", **keys):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_data(DataSpec(name, **{"label": "kind", **keys}), folder, True)


@tables
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("dog\n5", "dog\n\n,,\n5") + "\n\n",
        CLEAN.replace("kind", "KIND").replace("6,cat", "6,Cat"),
        "\ufeff" + CLEAN,
        "My pets\n\n" + CLEAN,
        "# My pets\n# weighed in May\n" + CLEAN,
        CLEAN.replace("dog\n5", "dog\r\n  \n5"),
        CLEAN.replace("6,cat", "6,\uff43at"),
        "My pets,,\n,,\n" + CLEAN,
        re.sub(r"[^,\n]+", lambda cell: f'"{cell[0]}"', CLEAN),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    data = load_table(tmp_path, text)
    assert (data.train.x.tolist(), data.train.y.tolist()) == (X, Y)
    assert [name.lower() for name in data.features.classes] == ["cat", "dog"]


@tables
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("-3", ""), "row 2 below the header, column 'width': the cell is empty"),
        (CLEAN.replace("8.25", "tall"), "row 4 below the header, column 'height': 'tall' is not a finite"),
        (CLEAN.replace("8.25", "nan"), "row 4 below the header, column 'height'"),
        (CLEAN.replace("6,cat", "6,"), "row 3 below the header, column 'kind': the cell is empty"),
        (CLEAN.replace(",", ";").replace(".", ","), "write numbers as 1234.5"),
        (CLEAN.replace("kind", "kinds"), "no column 'kind'; did you mean 'kinds'"),
        (CLEAN.replace("5,6,cat", "5,cat"), "row 3 below the header"),
        (CLEAN.replace("5,6,cat", "5,000,6,cat"), "row 3 below the header"),
        ("width,height,kind\n", "no rows"),
        (CLEAN.replace("-3", "#N/A"), "row 2 below the header, column 'width': '#N/A' is not a finite"),
        ("", "data.csv is empty"),
        (CLEAN.replace("cat", "ch\u00e2t").encode("cp1252"), "save it as CSV UTF-8"),
        (CLEAN.replace("kind", "pet"), "no column 'kind'; its header has height, pet, width"),
    ],
)
def test_a_bad_table_is_refused_with_the_place(tmp_path, text, cause):
    with pytest.raises(MeshError, match=re.escape(cause)):
        load_table(tmp_path, text)


@tables
@pytest.mark.parametrize("swallowed", [0, 1, 50])
def test_an_open_quote_is_refused_and_a_note_of_two_lines_is_not(tmp_path, swallowed):
    rows = "x,note,kind\n1,,cat\n2,{},cat\n" + "3,,dog\n" * swallowed + "4,{},dog\n"
    with pytest.raises(MeshError, match="row 2 below the header, column 'note': a quote is left open"):
        load_table(tmp_path, rows.format('"bob', '12" pipe'), ignore=("note",))
    data = load_table(tmp_path, rows.format('"bob,\nagain"', "pipe"), ignore=("note",))
    assert len(data.train.x) == 3 + swallowed


@tables
def test_columns_with_like_names_are_not_mixed_up(tmp_path):
    data = load_table(tmp_path, "x2,x\u00b2,t,T,kind\n1,2,3,4,cat\n5,6,7,8,dog\n")
    assert data.train.x.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    with pytest.raises(MeshError, match="several columns that 'T' may mean"):
        load_table(tmp_path, "t,p,T\n1,2,3\n", label="T")


@tables
def test_a_row_number_and_large_targets_get_a_warning(tmp_path, caplog):
    (tmp_path / "data.csv").write_text("id,price\n" + "".join(f"{i},{i}000\n" for i in range(30)))
    load_data(DataSpec("data.csv", label="price"), tmp_path, False)
    assert "'id' only counts the rows" in caplog.text and "targets reach 29000" in caplog.text


@tables
def test_parquet_and_hostile_names(tmp_path):
    import duckdb

    name = 'a"; DROP TABLE cells; --'
    data = load_table(tmp_path, CLEAN.replace("width", '"a""; DROP TABLE cells; --"'), "it's [1].csv")
    assert data.features.columns == (name, "height") and data.train.x.tolist() == X
    (tmp_path / "clean.csv").write_text(CLEAN)
    duckdb.read_csv(tmp_path / "clean.csv").write_parquet(str(tmp_path / "data.parquet"))
    assert load_data(DataSpec("data.parquet", label="kind"), tmp_path, True).train.x.tolist() == X


@tables
def test_scaling_and_columns_come_from_the_training_set(tmp_path):
    (tmp_path / "test.csv").write_text("Kind,note,HEIGHT,width\ndog,x,20,10\n")
    data = load_table(tmp_path, CLEAN, test="test.csv", standardize=True)
    assert (data.test.x.tolist(), data.test.y.tolist()) == ([[10, 20]], [[1]])
    assert read_inputs(tmp_path / "test.csv", data.features).tolist() == [[10, 20]]
    np.testing.assert_allclose(
        [data.features.shift, data.features.scale], [np.mean(X, 0), 1 / np.std(X, 0)], 1e-6
    )
    (tmp_path / "test.csv").write_text("width,height,kind\n1,2,eel\n")
    with pytest.raises(MeshError, match="row 1: the class 'eel' is not in the training set"):
        load_table(tmp_path, CLEAN, test="test.csv")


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


@tables
def test_a_path_that_would_name_another_table_is_refused(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("a/b[1].csv", "a\\b.csv"):
        assert load_table(tmp_path, CLEAN, name).train.x.tolist() == X
    with pytest.raises(MeshError, match=re.escape("a\\b[1].csv: a table's path cannot have both")):
        load_table(tmp_path, CLEAN.replace("1.5", "9"), "a\\b[1].csv")


@tables
def test_a_packed_table_is_read_whole_or_refused(tmp_path):
    packed = gzip.compress(CLEAN.encode())
    assert load_table(tmp_path, packed, "data.csv.gz").train.x.tolist() == X
    for damaged in (packed[:-12], packed[:-8] + bytes(8)):
        with pytest.raises(MeshError, match=r"cannot read .*data\.csv\.gz"):
            load_table(tmp_path, damaged, "data.csv.gz")


def long_table_job(folder, millions):
    job = write_job(folder, data={"train": "rows.csv.gz", "label": "kind"})
    rows = gzip.compress(b"0,0,a\n" * 1_000_000)
    (folder / "rows.csv.gz").write_bytes(gzip.compress(b"x,y,kind\n") + rows * millions)
    return job


@tables
def test_a_small_file_that_expands_beyond_memory_is_refused(tmp_path, make_group):
    group = make_group(1, long_table_job(tmp_path, 160), start=False)
    group.start(0, prefix=["prlimit", f"--as={4 << 30}"])
    assert "rows.csv.gz is too large to read as a table" in group.refusal(0)


@tables
def test_a_parquet_file_that_expands_beyond_memory_is_refused(tmp_path, monkeypatch):
    import duckdb

    duckdb.sql("SELECT 0 AS x, 0 AS kind FROM range(100000)").write_parquet(str(tmp_path / "data.parquet"))
    monkeypatch.setattr("mesh.views.data.tables.usable_memory", lambda: 1 << 20)
    with pytest.raises(MeshError, match=r"data\.parquet is too large"):
        load_data(DataSpec("data.parquet", label="kind"), tmp_path, True)


@tables
@pytest.mark.skipif(usable_memory() < 5 << 30, reason="with under 5 GiB of memory, the table is refused")
def test_a_peer_obeys_sigterm_while_it_reads_a_table(tmp_path, make_group):
    group = make_group(1, long_table_job(tmp_path, 100), start=False)
    group.start(0)
    peer = psutil.Process(group.processes[0].pid)
    eventually(lambda: any(file.path.endswith(".gz") for file in peer.open_files()))
    # By then the cells have been counted, and DuckDB is at work.
    busy_s = peer.cpu_times().user + 4
    eventually(lambda: peer.cpu_times().user > busy_s)
    group.signal(0, signal.SIGTERM)
    assert group.processes[0].wait(4) in (0, -signal.SIGTERM) and not group.log(0)
