"""Tables, as people and their programs save them."""

import cProfile
import gzip
import io
import logging
import pstats
import re
import signal
import tracemalloc
from dataclasses import replace

import numpy as np
import psutil
import pytest

from mesh.errors import MeshError
from mesh.views.data.datasets import load_as_stored, load_data, split
from mesh.views.data.inputs import read_inputs
from mesh.views.spec.features import Encoding
from mesh.views.spec.job import DataSpec
from tests.support.daemons import eventually
from tests.support.jobs import write_job

CLEAN = "width,height,kind\n1.5,2,cat\n-3,4e1,dog\n5,6,cat\n7,8.25,dog\n"
X, Y = [[1.5, 2], [-3, 40], [5, 6], [7, 8.25]], [[0], [1], [0], [1]]


def load_table(folder, text, name="data.csv", **keys):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_data(DataSpec(name, **{"label": "kind", **keys}), folder, True)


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
        "My pets, in May\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        "# " + CLEAN,
        f"```csv\n{CLEAN}```\n",
        CLEAN + "Total,56.25,\nSource: the vet,,\n",
        CLEAN.replace("-3", "3-"),
        CLEAN + "10.5,56.25,\n",
        re.sub(r"[a-z]{3,}", lambda cell: f"'{cell[0]}'", CLEAN),
        "# " + CLEAN.replace(",", "   "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("-3", "\u22123").replace("4e1", "+40"),
        CLEAN.replace("1.5", "$1.50").replace("-3", "($3.00)").replace("\n5", "\n$5").replace("7", "$7"),
        "width,height,kind\n150%,2,cat\n-300%,40,dog\n500%,6,cat\n700%,8.25,dog\n",
        re.sub(r"[^,\n]+", lambda cell: f'"{cell[0]}"', CLEAN),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    data = load_table(tmp_path, text)
    assert (data.train.x.tolist(), data.train.y.tolist()) == (X, Y)
    assert [name.lower() for name in data.features.classes] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("8.25", "tall"), "row 4 below the header, column 'height': 'tall' is not a finite"),
        (CLEAN.replace("8.25", "inf"), "row 4 below the header, column 'height'"),
        (CLEAN.replace(",", ";").replace("1.5", "1,5"), "has '1,5', but"),
        ("width;kind\n1,500;cat\n2;dog\n", "has '1,500', whose mark may be a decimal one"),
        ("rent;kind\n950;cat\n1.200;dog\n", "has '1.200', whose mark may be"),
        ("price,b,kind\n1,100,2,cat\n1,200,3,dog\n", "row 1 below the header: it has a cell under no"),
        ("width,kind\n15%,cat\n2,dog\n7%,dog\n", "row 2 below the header, column 'width': '2' is not"),
        ("width,kind\n1e-50,cat\n0,dog\n", "too small for float32"),
        ("a b kind\n1 2 cat\n3 dog\n4 5 cat\n", "row 2 below the header"),
        (CLEAN.replace("cat", "a").replace("dog", "A"), "has the labels 'A' and 'a'"),
        (CLEAN.partition("\n")[2], "looks like data: '1.5', '2', 'cat'. Set data.header = false"),
        (CLEAN + CLEAN, "row 5 below the header, column 'width': 'width' is not a finite"),
        (CLEAN.replace("kind", "kinds"), "no column 'kind'; did you mean 'kinds'"),
        (CLEAN.replace("5,6,cat", "5,cat"), "row 3 below the header"),
        (CLEAN.replace("5,6,cat", "5,000,6,cat"), "row 3 below the header"),
        ("width,height,kind\n", "no rows"),
        (CLEAN.replace("-3", "#REF!"), "row 2 below the header, column 'width': '#REF!' is not a finite"),
        ("", "data.csv is empty"),
        (CLEAN.replace("cat", "ch\u00e2t").encode("cp1252"), "save it as CSV UTF-8"),
        (CLEAN.replace("kind", "pet"), "no column 'kind'; its header has height, pet, width"),
    ],
)
def test_a_bad_table_is_refused_with_the_place(tmp_path, text, cause):
    with pytest.raises(MeshError, match=re.escape(cause)):
        load_table(tmp_path, text)


@pytest.mark.parametrize("swallowed", [0, 1, 50])
def test_an_open_quote_is_refused_and_a_note_of_two_lines_is_not(tmp_path, swallowed):
    rows = "x,note,kind\n1,,cat\n2,{},cat\n" + "3,,dog\n" * swallowed + "4,{},dog\n"
    with pytest.raises(MeshError, match="row 2 below the header, column 'note': a quote is left open"):
        load_table(tmp_path, rows.format('"bob', '12" pipe'), ignore=("note",))
    data = load_table(tmp_path, rows.format('"bob,\nagain"', "pipe"), ignore=("note",))
    assert len(data.train.x) == 3 + swallowed


def test_columns_with_like_names_are_not_mixed_up(tmp_path):
    data = load_table(tmp_path, "x2,x\u00b2,t,T,kind\n1,2,3,4,cat\n5,6,7,8,dog\n")
    assert data.train.x.tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    with pytest.raises(MeshError, match="several columns that 'T' may mean"):
        load_table(tmp_path, "t,p,T\n1,2,3\n", label="T")


def test_a_row_number_and_large_targets_get_a_warning(tmp_path, caplog):
    (tmp_path / "data.csv").write_text("id,price\n" + "".join(f"{i},{i}000\n" for i in range(30)))
    load_data(DataSpec("data.csv", label="price"), tmp_path, False)
    assert "'id' only counts the rows" in caplog.text and "targets reach 29000" in caplog.text


@pytest.mark.needs("duckdb")
def test_parquet_and_hostile_names(tmp_path):
    import duckdb

    name = 'a"; DROP TABLE cells; --'
    data = load_table(tmp_path, CLEAN.replace("width", '"a""; DROP TABLE cells; --"'), "it's [1].csv")
    assert data.features.columns == (name, "height") and data.train.x.tolist() == X
    (tmp_path / "clean.csv").write_text(CLEAN)
    duckdb.read_csv(tmp_path / "clean.csv").write_parquet(str(tmp_path / "data.parquet"))
    assert load_data(DataSpec("data.parquet", label="kind"), tmp_path, True).train.x.tolist() == X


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


@pytest.mark.needs("duckdb")
def test_a_path_is_never_taken_for_a_pattern(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("a/b[1].csv", "a\\b.csv"):
        assert load_table(tmp_path, CLEAN, name).train.x.tolist() == X
    assert load_table(tmp_path, CLEAN.replace("1.5", "9"), "a\\b[1].csv").train.x[0, 0] == 9
    with pytest.raises(MeshError, match=re.escape("a\\b[1].pq: a Parquet file's path cannot have both")):
        load_table(tmp_path, CLEAN, "a\\b[1].pq")


def test_a_packed_table_is_read_whole_or_refused(tmp_path):
    packed = gzip.compress(CLEAN.encode())
    assert load_table(tmp_path, packed, "data.csv.gz").train.x.tolist() == X
    for damaged in (packed[:-12], packed[:-8] + bytes(8)):
        with pytest.raises(MeshError, match=r"cannot read .*data\.csv\.gz"):
            load_table(tmp_path, damaged, "data.csv.gz")


@pytest.mark.needs("duckdb")
def test_a_table_packed_by_zstandard_is_read_whole_or_refused(tmp_path):
    import duckdb

    (tmp_path / "clean.csv").write_text(CLEAN)
    duckdb.read_csv(tmp_path / "clean.csv").write_csv(str(tmp_path / "packed"), compression="zstd")
    packed = (tmp_path / "packed").read_bytes()
    assert load_table(tmp_path, packed, "data.csv.zst").train.x.tolist() == X
    with pytest.raises(MeshError, match=r"cannot read .*data\.csv\.zst"):
        load_table(tmp_path, packed[:-12], "data.csv.zst")


def long_table_job(folder, millions):
    job = write_job(folder, data={"train": "rows.csv.gz", "label": "kind"})
    rows = gzip.compress(b"0,0,a\n" * 1_000_000)
    (folder / "rows.csv.gz").write_bytes(gzip.compress(b"x,y,kind\n") + rows * millions)
    return job


def test_a_small_file_that_expands_beyond_memory_is_refused(tmp_path, make_group):
    group = make_group(1, long_table_job(tmp_path, 160), start=False)
    group.start(0, prefix=["prlimit", f"--as={4 << 30}"])
    assert "rows.csv.gz is too large to read as a table" in group.refusal(0)


@pytest.mark.needs("duckdb")
def test_a_parquet_file_that_expands_beyond_memory_is_refused(tmp_path, monkeypatch):
    import duckdb

    duckdb.sql("SELECT 0 AS x, 0 AS kind FROM range(100000)").write_parquet(str(tmp_path / "data.parquet"))
    monkeypatch.setattr("mesh.views.data.tables.cells.usable_memory", lambda: 1 << 20)
    with pytest.raises(MeshError, match=r"data\.parquet is too large"):
        load_data(DataSpec("data.parquet", label="kind"), tmp_path, True)


def test_a_peer_obeys_sigterm_while_it_reads_a_table(tmp_path, make_group):
    group = make_group(1, long_table_job(tmp_path, 20), start=False)
    group.start(0)
    peer = psutil.Process(group.processes[0].pid)
    eventually(lambda: any(file.path.endswith(".gz") for file in peer.open_files()))
    # By then the cells have been counted, and are being read.
    busy_s = peer.cpu_times().user + 1
    eventually(lambda: peer.cpu_times().user > busy_s)
    group.signal(0, signal.SIGTERM)
    assert group.processes[0].wait(4) in (0, -signal.SIGTERM) and not group.log(0)


FROM_R = (
    '"1",1.5,"red",TRUE,"cat"\n"2",NA,"blue",FALSE,"dog"\n'
    '"3",2500.25,NA,FALSE,"cat"\n"4",4,"red",TRUE,"dog"\n'
)
# What each program writes for one table, with a column of each kind and a gap in two of them.
WRITTEN = {
    "by hand": "size,colour,member,kind\n1.5,red,yes,cat\n,blue,no,dog\n2500.25,,no,cat\n4,red,Yes,dog\n",
    "R's write.csv": '"","size","colour","member","kind"\n' + FROM_R,
    "R's write.csv2": '"";"size";"colour";"member";"kind"\n' + FROM_R.replace(",", ";").replace(".", ","),
    "R's write.table": '"size" "colour" "member" "kind"\n' + FROM_R.replace(",", " "),
    "Excel": "\ufeffsize,colour,member,kind\r\n1.50,red,TRUE,cat\r\n#N/A,blue,FALSE,dog\r\n"
    '"2,500.25",,FALSE,cat\r\n4.00,Red,TRUE,dog\r\n,,,\r\n',
    "a German Excel": "size;colour;member;kind\n1,50;red;Y;cat\n;blue;N;dog\n2.500,25;;N;cat\n4;red;Y;dog\n",
}
ENCODED = [[1.5, 0, 1, 0, 1], [4, 1, 0, 0, 0], [2500.25, 0, 0, 1, 0], [4, 0, 1, 0, 1]]


@pytest.mark.parametrize("writer", WRITTEN)
def test_each_programs_table_becomes_the_same_inputs(tmp_path, writer):
    data = load_table(tmp_path, WRITTEN[writer])
    assert (data.train.x.tolist(), data.features.columns) == (ENCODED, ("size", "colour", "member"))


@pytest.mark.needs("pandas")
def test_what_pandas_and_numpy_write_by_default(tmp_path):
    import pandas

    frame = pandas.read_csv(io.StringIO(WRITTEN["by hand"])).assign(member=[True, False, False, True])
    frame.index = [7, 2, 9, 4]
    again = pandas.read_csv(io.StringIO(frame.to_csv()))
    for text in (frame.to_csv(), frame.to_csv(sep="\t"), again.to_csv(), frame.to_string()):
        assert load_table(tmp_path, text).train.x.tolist() == ENCODED
    for options, keys in [
        ({}, {"header": False, "label": 2}),
        ({"header": "a b kind"}, {}),
        ({"header": "a,b,kind", "delimiter": ","}, {}),
    ]:
        np.savetxt(text := io.StringIO(), np.hstack([X, Y]), **options)
        data = load_table(tmp_path, text.getvalue(), **keys)
        assert (data.train.x.tolist(), data.train.y.tolist()) == (X, Y)
    assert load_table(tmp_path, pandas.DataFrame(np.hstack([X, Y])).to_csv(), label=2).train.x.tolist() == X


def rows_of(header, rows):
    return "".join(f"{','.join(map(str, row))}\n" for row in [[header], *rows])


def test_names_dates_and_text_are_left_out_and_the_run_says_what_it_read(tmp_path, caplog):
    rows = [
        (
            f"O'Neil {i // 2 * 2 + i % 3}x{i % 2}",
            f"2024-01-0{i % 3 + 1}",
            f"{i % 2 + 1} Mar 2024",
            "",
            7 * i if i % 4 else f"PC {i}",
            i % 5 or "?",
            "ab"[i % 2] * 3,
        )
        for i in range(60)
    ]
    caplog.set_level(logging.INFO, "mesh.data")
    data = load_table(tmp_path, rows_of("name,day,month,none,ticket,x,kind", rows))
    assert data.features.columns == ("x",)
    said = ["60 rows of 7 columns", "classes: 'aaa' (30), 'bbb' (30)", "'x': numbers; 12 gaps filled with 2"]
    reasons = {"name": "names", "day": "dates", "month": "dates", "none": "no values", "ticket": "a mixture"}
    said += [f"{name!r} is left out: it holds {reason}" for name, reason in reasons.items()]
    assert not [text for text in said if text not in caplog.text]


@pytest.mark.parametrize("numbers", [range(200), [1, 2, 3] * 30], ids=["many values", "few values"])
@pytest.mark.parametrize("typos", [1, 20])
def test_numbers_with_a_typo_never_become_categories(tmp_path, numbers, typos):
    text = rows_of("x,kind", [(x, "cat") for x in [*numbers, *["1O"] * typos]])
    with pytest.raises(MeshError, match=f"row {len(numbers) + 1} below the header, column 'x': '1O' is not"):
        load_table(tmp_path, text)
    assert load_table(tmp_path, text, missing=("1o",)).features.shape == (1,)
    assert load_table(tmp_path, text, categories=("x",)).features.shape == (len(set(numbers)) + 1,)


def test_other_files_take_the_training_sets_encodings(tmp_path, caplog):
    features = load_table(tmp_path, WRITTEN["by hand"], standardize=True).features
    assert (features.shift[1:4], features.scale[1:4]) == ((0, 0, 0), (1, 1, 1))
    (tmp_path / "new.csv").write_text("member,COLOUR,size\nTRUE,Blue,?\n,green,7\n")
    assert read_inputs(tmp_path / "new.csv", features).tolist() == [[4, 1, 0, 0, 1], [7, 0, 0, 0, 0]]
    assert "column 'COLOUR': training did not see 'green'" in caplog.text
    (tmp_path / "new.csv").write_text("member,colour,size\nyes,red,big\n")
    with pytest.raises(MeshError, match="row 1 below the header, column 'size': 'big' is not"):
        read_inputs(tmp_path / "new.csv", features)


def test_nothing_is_learned_from_the_validation_rows(tmp_path):
    kinds = np.arange(40) % 4 == 0
    kept, held = split(kinds, 0.2)
    assert (kinds[held].sum(), len(held), sorted([*kept, *held])) == (2, 8, list(range(40)))
    rows = [[i, "red", int(kind)] for i, kind in enumerate(kinds)]
    for row in held:
        rows[row][:2] = "" if row == held[0] else 1e6, "blue"
    data = load_table(tmp_path, rows_of("x,colour,kind", rows), validation=0.2, standardize=True)
    assert data.features.encodings == (Encoding(fill=kept[15]), Encoding(("red",)))
    assert data.features.shift[0] == np.float32(kept.mean()) and data.validation.x[0].tolist() == [
        kept[15],
        0,
    ]


def test_a_split_leaves_every_class_something_to_train_on():
    for seed in range(50):
        groups = np.random.default_rng(seed).zipf(1.5, 30)
        assert set(groups[split(groups, 0.1 + seed / 70)[0]]) == set(groups)
    with pytest.raises(MeshError, match="holds out none of 3 examples"):
        split(np.zeros(3), 0.1)


def test_seconds_since_1970_keep_their_differences(tmp_path):
    text = rows_of("time,kind", [(1_700_000_000 + 3 * i, i % 2) for i in range(9)])
    data = load_table(tmp_path, text)
    assert data.train.x.ravel().tolist() == list(range(0, 27, 3))
    assert (read_inputs(tmp_path / "data.csv", data.features) == data.train.x).all()
    with pytest.raises(MeshError, match="float32 cannot tell these targets apart"):
        load_data(DataSpec("data.csv", label="time"), tmp_path, False)


def test_labels_and_their_spellings(tmp_path, caplog):
    def read(labels, **keys):
        data = load_table(tmp_path, rows_of("x,kind", enumerate(labels.split("|"))), **keys)
        return data.features.classes, data.train.x.ravel().tolist(), data.train.y.ravel().tolist()

    assert (
        read("1|NA|0||1.0") == ((), [0, 2, 4], [1, 0, 1]) and "without a label left out: 2, 4" in caplog.text
    )
    assert read("-1.0|1|-1|-1|+1|1") == (("-1", "1"), [0, 1, 2, 3, 4, 5], [0, 1, 0, 0, 1, 1])
    assert read("EU|NA")[0] == ("EU", "NA") and "'NA' is taken as a class" in caplog.text
    assert read("EU|NA|US", missing=("NA",)) == (("EU", "US"), [0, 2], [0, 1])
    assert read("a|A|b", match_case=True) == (("A", "a", "b"), [0, 1, 2], [1, 0, 2])
    assert read("y|Y|n|y", match_case=False) == (("n", "y"), [0, 1, 2, 3], [1, 1, 0, 1])
    assert len(read("cat|" * 5 + "cat.")[0]) == 2 and "'cat.' is not 'cat'" in caplog.text
    assert read("Cat|cat|cat")[0] == ("cat",) and "'cat' and 'Cat', which are taken as one" in caplog.text


def test_without_a_header_a_file_to_predict_from_may_lack_the_label(tmp_path):
    features = load_table(tmp_path, "cat,1,2\ndog,3,4\n", label="0", header=False).features
    for text in ("?,5,6\n", "5,6\n"):
        (tmp_path / "new.csv").write_text(text)
        assert read_inputs(tmp_path / "new.csv", features).tolist() == [[5, 6]]
    (tmp_path / "new.csv").write_text("5,6,7,8\n")
    with pytest.raises(MeshError, match="has 4 columns; the training set had 3"):
        read_inputs(tmp_path / "new.csv", features)


def test_only_a_row_of_sums_is_taken_for_totals(tmp_path):
    for last, rows in (("total,2", 4), ("average,6", 4), ("Total,6", 3), (",6", 3)):
        (tmp_path / "data.csv").write_text(f"sex,y\nm,1\nf,2\nm,3\n{last}\n")
        assert len(load_data(DataSpec("data.csv", label="y"), tmp_path, False).train.x) == rows


@pytest.mark.parametrize(
    "words", ["Marketing 1|Junior 2", "16:10|4:30", "1.2.0|1.3.1", "F|F", "yes|", "1|", "T|N"]
)
def test_these_are_categories(tmp_path, words):
    text = rows_of("x,kind", [(word, 0) for word in words.split("|") * 3])
    assert {*load_table(tmp_path, text).features.encodings[0].categories} == {*words.split("|")}


def test_one_row_is_read_as_the_training_set_was(tmp_path):
    features = load_table(tmp_path, "a;b;c;kind\nY;5%;0.5;cat\nN;7%;2;dog\n").features
    (path := tmp_path / "one.csv").write_text("a;b;c\nY;50%;1.250\n")
    assert read_inputs(path, features).tolist() == [[1, 0.5, 1.25]]
    path.write_text("a;b;c\nN;5;1\n")
    with pytest.raises(MeshError, match="column 'b': in training, its numbers had a percent sign"):
        read_inputs(path, features)


@pytest.mark.parametrize(
    "text",
    [
        '"name" "x" "kind"\n"1" "Smith, J" "u" "cat"\n"2" "Lee, K" "v" "dog"\n',
        '"name" "x" "kind"\n"a" "p" "u" "cat"\n"b" "q" "v" "dog"\n',
        "# of kids,x,kind\nmany,u,cat\nfew,v,dog\n",
    ],
)
def test_a_header_above_words_is_found(tmp_path, text):
    data = load_table(tmp_path, text)
    assert data.features.encodings[-1].categories == ("u", "v") and data.features.classes == ("cat", "dog")


def test_a_run_that_the_first_release_misread_still_opens(tmp_path):
    """The digest is that release's: it took the index as an input, blurred the time, and had a class NA."""
    (tmp_path / "t.csv").write_text(",time,y\n0,1700000001,1\n1,1700000002,NA\n2,1700000003,0\n")
    spec, stored = DataSpec("t.csv", label="y"), {"data": "3 examples, SHA-256 975064acb801526c4689a06e"}
    assert load_data(replace(spec, reader=1), tmp_path, True).digest() == stored["data"]
    assert load_as_stored(spec, tmp_path, True, False, stored).features.shape == (2,)
    assert load_data(spec, tmp_path, True).train.x.tolist() == [[0], [2]]
    (tmp_path / "t.csv").write_text(",time,y\n0,5,1\n1,6,0\n")
    with pytest.raises(MeshError, match="has changed since the model was trained"):
        load_as_stored(spec, tmp_path, True, False, stored)


def test_several_targets(tmp_path):
    (tmp_path / "data.csv").write_text("a,x,b\n1,2,3\n4,5,\n7,8,9\n")
    data = load_data(DataSpec("data.csv", label=("b", "a")), tmp_path, False)
    assert (data.train.x.tolist(), data.train.y.tolist()) == ([[2], [8]], [[3, 1], [9, 7]])


def test_calls_and_memory_grow_as_the_rows_and_the_columns_do(tmp_path):
    def cost(rows, columns):
        text = rows_of(",".join(f"g{i}" for i in range(columns)) + ",kind", [[1.5] * columns + [0]] * rows)
        tracemalloc.start()
        with cProfile.Profile() as profile:
            load_table(tmp_path, text)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([pstats.Stats(profile).total_calls, peak])

    small = cost(40, 30)
    assert (cost(400, 30) < 11 * small).all() and (cost(40, 300) < 11 * small).all()
