"""Each file format, as people save it. Rows are read in this process, with no model."""

import gzip
import io
import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from reading import png, read, saved

import raydist
from raydist.data import decode, roles, sources
from raydist.data.source import KnownSchema
from raydist.data.sources import arrow, formats
from raydist.data.sources.csv import records as csv_records
from raydist.data.sources.reader import TableReader
from raydist.data.tasks import ThreadTasks

ROWS = {
    "size": [1.5, -2.25, 1000.0],
    "count": [1, 2, 2**53 + 1],
    "town name": ["Zürich", "a, b", "c"],
}
CSV = 'size,count,town name\n1.5,1,Zürich\n-2.25,2,"a, b"\n1000.0,9007199254740993,c\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in pa.table(ROWS).to_pylist())


def as_arrow(new_writer, table):
    with new_writer(stream := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    return stream.getvalue()


def as_feather(**options):
    pyarrow.feather.write_feather(pa.table(ROWS), stream := io.BytesIO(), **options)
    return stream.getvalue()


SAVED_AS = {
    "csv": {"a.csv": CSV},
    "tsv": {"a.tsv": CSV.replace(",", "\t").replace("a\t b", "a, b")},
    "mark": {"a.csv": "\ufeff" + CSV},
    "crlf": {"a.csv": CSV.replace("\n", "\r\n")},
    "cr": {"a.csv": CSV.replace("\n", "\r")},
    "decimal_commas": {
        "a.csv": "size;count;town name\n1,5;1;Zürich\n-2,25;2;a, b\n1.000,0;9007199254740993;c"
    },
    "utf_16": {"a.csv": CSV.encode("utf-16")},
    "utf_16_unmarked": {"a.csv": CSV.encode("utf-16-le")},
    "latin_1": {"a.csv": CSV.encode("latin-1")},
    "blank_lines": {"a.csv": "\n" + CSV.replace("\n", "\n\n") + ",,\n \n"},
    "title": {"a.csv": "Towns, by size\nExported on Monday,,\n\n" + CSV},
    "header_spelling": {"a.csv": CSV.replace("size,count,town name", " SIZE , Count,Town_Name")},
    "upper_case": {"A.CSV": CSV},
    "no_extension": {"part-0": CSV},
    "gzip": {"a.csv.gz": gzip.compress(CSV.encode())},
    "markers": {
        "a.csv": CSV,
        "_SUCCESS": "",
        ".a.csv.crc": b"\0",
        "_tmp/b.csv": "x",
        "README.md": "x",
    },
    "two_files": {
        "a.csv": CSV.rpartition("1000.0")[0],
        "b.csv": "town name,count,size\nc,9007199254740993,1000",
    },
    "json_lines": {"a.jsonl": JSONL},
    "json_lines_from_windows": {
        "A.JSONL": (JSONL + "\n").replace("\n", "\r\n\r\n").encode("utf-16")
    },
    "json_array": {"a.json": json.dumps(pa.table(ROWS).to_pylist())},
    "json_array_indented": {"rows": json.dumps(pa.table(ROWS).to_pylist(), indent=2)},
    "arrow_file": {"a.arrow": as_arrow(pa.ipc.new_file, pa.table(ROWS))},
    "arrow_file_gzip": {"a.arrow.gz": gzip.compress(as_arrow(pa.ipc.new_file, pa.table(ROWS)))},
    "arrow_stream": {"a.arrow": as_arrow(pa.ipc.new_stream, pa.table(ROWS))},
    "arrow_stream_unnamed": {"part-0": as_arrow(pa.ipc.new_stream, pa.table(ROWS))},
    "feather": {"a.feather": as_feather(chunksize=2, compression="zstd")},
    "feather_1": {"part-0": as_feather(version=1)},
    "parquet": {"A.PARQUET": pa.table(ROWS), "_SUCCESS": "", "empty.parquet": pa.table(ROWS)[:0]},
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_form_gives_the_clean_rows(tmp_path, form):
    assert read(saved(tmp_path, SAVED_AS[form]), features=list(ROWS)) == ROWS


@pytest.mark.parametrize("make", [dict, pa.table, pd.DataFrame])
def test_sources_in_memory(make):
    assert read(make(ROWS)) == ROWS


def test_a_folder_of_images(tmp_path):
    saved(tmp_path, {"dog/1.png": png(1), "cat/2.PNG": png(2), "cat/.DS_Store": b"x"})
    assert read(tmp_path, label="label") == {"image": [png(2), png(1)], "label": [0, 1]}
    assert read(tmp_path, features="path")["path"] == [
        f"{tmp_path}/cat/2.PNG",
        f"{tmp_path}/dog/1.png",
    ]
    assert raydist.Input(tmp_path, label="label").class_names() == ["cat", "dog"]


def test_an_image_is_known_by_its_bytes_too(tmp_path, warnings_logged):
    files = {f"cat/{at}.png": png(at) for at in range(4)} | {"dog/1.dat": png(9), "list.txt": "BMW"}
    assert read(saved(tmp_path, files), label="label")["label"] == [0, 0, 0, 0, 1]
    assert warnings_logged() == [
        f"these files are not images, and are left out: '{tmp_path}/list.txt'"
    ]
    old = KnownSchema(reads_verbatim=True)
    assert sources.prepare(raydist.Input(tmp_path), ThreadTasks, known=old).open().rows == 4
    with pytest.raises(raydist.InputError, match=r"2.heic is a HEIC"):
        read(saved(tmp_path, {"dog/2.heic": b"\0\0\0\x18ftypheic\0\0\0\0"}))


@pytest.mark.parametrize("pattern", ["", "/*", "/**/*"])
def test_the_log_names_files_that_are_passed_over(tmp_path, caplog, pattern):
    passed = {"_2024.csv": CSV, "_tmp/b.csv": CSV, "README.md": "x", "b.csv": "", "c.csv": "size\n"}
    saved(tmp_path, {"a.csv": CSV, **passed})
    for _ in range(2):
        assert read(f"{tmp_path}{pattern}") == ROWS
    said = " ".join(each for each in caplog.messages if each.startswith("passed over"))
    assert sorted(re.findall(f"'{tmp_path}/(.*?)'", said)) == sorted(
        name.split("/")[0] for name in passed
    )


def test_a_large_arrow_batch_is_read_in_parts_and_a_damaged_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, "_TABLE_BYTES", 100)
    table = pa.table({"x": range(50), "s": pa.array(["a", "b"] * 25).dictionary_encode()})
    assert read(saved(tmp_path, {"a.arrow": as_arrow(pa.ipc.new_file, table)})) == table.to_pydict()
    for write in (pa.ipc.new_file, pa.ipc.new_stream):
        with pytest.raises(raydist.InputError, match=r"Can't read .*a.arrow as Arrow"):
            read(saved(tmp_path, {"a.arrow": as_arrow(write, table)[:-30]}))


class OrcReader(TableReader):
    def read(self, file):
        with file.filesystem.open_input_file(file.path) as stream:
            stripes = pyarrow.orc.ORCFile(stream)
            for index in range(stripes.nstripes):
                yield pa.table(stripes.read_stripe(index))


def test_a_new_format_is_one_class_and_one_entry(tmp_path, monkeypatch):
    def orc(columns):
        pyarrow.orc.write_table(pa.table(columns), stream := pa.BufferOutputStream())
        return stream.getvalue().to_pybytes()

    added = formats.Format("ORC", "orc", OrcReader, magic=b"ORC")
    monkeypatch.setattr(formats, "FORMATS", [*formats.FORMATS, added])
    assert read(saved(tmp_path / "one", {"a.orc": orc(ROWS)})) == ROWS
    files = {"a.orc": orc({"X": [1, 2, 3], "y": [*"bab"]}), "b": orc({"x": [0.5]})}
    folder = saved(tmp_path / "two", files)
    found = read(folder, features="x", label="y", defaults={"y": "c"})
    assert found == {"x": [1, 2, 3, 0.5], "y": [1, 0, 1, 2]}
    with pytest.raises(raydist.InputError, match=r"two/b, column 'y', row 0 .*null"):
        read(folder)
    with pytest.raises(raydist.InputError, match=r"Can't read .*c.orc as ORC"):
        read(saved(folder, {"c.orc": orc(ROWS)[:-9]}))


@pytest.mark.parametrize(
    ("source", "rows"),
    [
        ("{}", [1, 2, 3]),
        ("{}/y=1/*.parquet", [1, 2]),
        ("{}/**/a.parquet", [1, 3]),
        ("file://{}/y=2", [3]),
        (["{}/y=2", "{}/y=1/b.parquet"], [3, 2]),
    ],
)
def test_paths_lists_globs_and_uris(tmp_path, source, rows):
    names = ["y=1/a.parquet", "y=1/b.parquet", "y=2/a.parquet"]
    saved(tmp_path, {name: pa.table({"x": [x]}) for x, name in enumerate(names, 1)})
    source = (
        source.format(tmp_path)
        if isinstance(source, str)
        else [each.format(tmp_path) for each in source]
    )
    assert read(source) == {"x": rows}
    assert read(tmp_path, features="y") == {"y": [1, 1, 2]}


def test_types_widen_between_files_and_defaults_fill_gaps(tmp_path):
    files = {
        "a.parquet": pa.table({"x": [1], "s": [None], "d": pa.array(["u"]).dictionary_encode()}),
        "b.parquet": pa.table({"x": [0.5, np.nan], "s": ["t", None], "d": ["v", "u"]}),
    }
    assert read(saved(tmp_path, files), defaults={"s": "?", "x": -1}) == {
        "x": [1.0, 0.5, -1.0],
        "s": ["?", "t", "?"],
        "d": ["u", "v", "u"],
    }


def test_only_the_columns_in_use_are_read(tmp_path):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"junk": np.arange(500), "x": np.arange(500)}), buffer)
    data = bytearray(buffer.getvalue())
    data[4:200] = bytes(196)
    saved(tmp_path, {"a.parquet": bytes(data)})
    assert read(tmp_path, features="x") == {"x": list(range(500))}
    with pytest.raises(raydist.InputError, match=r"Can't read .*a.parquet"):
        read(tmp_path)


BAD = {
    r"a.csv, column 'y', row 1 .*: a value is null.*defaults": {"a.csv": "x,y\n1,2\n3,\n"},
    r"a.csv, column 'y', row 0 .*: a value is null": {"a.csv": "x,y\n1,NaN\n3,4\n"},
    r"a.csv, column 'y', row 1 \(line 3\): a value is null": {"a.csv": "x,y\n1,2\n3\n4,5\n6,7\n"},
    r"a.csv, row 1 .*: it has 3 cells, but the header has 2": {
        "a.csv": "x,y\n1,2\n3,4,5\n4,5\n6,7\n"
    },
    r"a.svm is in the libsvm .*load_svmlight_file": {
        "a.svm": "# by hand\n+1 1:0.5 7:2\n-1\n-1 qid:3 2:1e-3\n"
    },
    r"a.csv, column 'x', row 0 .*'1.234' could have a decimal mark": {"a.csv": "x;y\n1.234;1\n"},
    r"a.csv has no rows": {"a.csv": "x,y\n"},
    r"a.csv has several columns that could be 'x'": {"a.csv": "x,x\n1,2\n"},
    r"Can't read .*a.csv.gz as CSV": {"a.csv.gz": gzip.compress(CSV.encode())[:-9]},
    r"a.csv is CSV, but .*b.jsonl is JSON Lines": {"a.csv": CSV, "b.jsonl": JSONL},
    r"a.xlsx is not Parquet, CSV": {"a.xlsx": b"PK\3\4\0\0\0\0"},
    r"a.jsonl, line 3: ": {"a.jsonl": JSONL[:-5]},
    r"a.json, line 1, at .*: it is not an object": {"a.json": "[[1, 2]]"},
    r"a.jsonl, column 'x', row 1 .*: a value is null": {"a.jsonl": '{"x": 1, "y": 1}\n{"y": 2}'},
    r"b.parquet, column 'x': it is string here, but int64 in .*a.parquet": {
        "a.parquet": pa.table({"x": [1]}),
        "b.parquet": pa.table({"x": ["1"]}),
    },
    r"b.parquet, column 'x': the column is missing": {
        "a.parquet": pa.table({"x": [1]}),
        "b.parquet": pa.table({"y": [1]}),
    },
    r"a.parquet, column 'x', row 1: a value is infinite": {
        "a.parquet": pa.table({"x": [1, np.inf]})
    },
    r"a.parquet, column 'x': a model can't take the type date32": {
        "a.parquet": pa.table({"x": pa.array([1], pa.date32())})
    },
    r"Can't read .*1.png as an image: it is cut short": {"cat/1.png": b"\x89PNG\r\n\x1a\n..."},
}


@pytest.mark.parametrize("message", BAD, ids=range(len(BAD)))
def test_bad_files_are_named_with_column_and_row(tmp_path, message):
    with pytest.raises(raydist.InputError, match=message):
        read(saved(tmp_path, BAD[message]))


def test_limits_are_stated(tmp_path):
    wide = ",".join(f"c{at}" for at in range(roles.MAX_COLUMNS + 1))
    with pytest.raises(raydist.InputError, match="20,001 columns in use, and the limit is 20,000"):
        read(saved(tmp_path / "wide", {"a.csv": f"{wide}\n{wide.replace('c', '')}\n"}))
    with pytest.raises(raydist.InputError, match="over the limit of 4,194,304 characters"):
        read(saved(tmp_path / "long", {"a.csv": "x\n" + "a" * csv_records.MAX_ROW_CHARS}))
    with pytest.raises(raydist.InputError, match="row 1: the value is over the limit of 64 MiB"):
        read({"x": [b"", bytes(decode.MAX_ROW_BYTES + 1)]})


def test_a_label_outside_the_classes(tmp_path):
    saved(tmp_path, {"a.csv": "x,y\n1,cat\n", "b.csv": "x,y\n1,dog\n2,cow\n"})
    assert read(tmp_path, label="y")["y"] == [0, 2, 1]
    with pytest.raises(raydist.InputError, match=r"b.csv, column 'y', row 1 .*'cow' is not one of"):
        read(tmp_path, label="y", classes=["dog", "cat"])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda batch, rng: batch["size"], "must return a dict"),
        (lambda batch, rng: {"size": batch["size"][1:]}, "must keep the rows"),
        (
            lambda batch, rng: {"size": batch["size"] * np.nan},
            "transform returns.*'size', row 0.*NaN",
        ),
    ],
)
def test_a_bad_transform_is_explained(transform, message):
    with pytest.raises(raydist.InputError, match=message):
        read(ROWS, transform=transform)


def test_text_that_begins_as_zlib_does_is_text(tmp_path):
    assert read(saved(tmp_path, {"a.csv": "x^2,y\n4,2\n"})) == {"x^2": [4], "y": [2]}
