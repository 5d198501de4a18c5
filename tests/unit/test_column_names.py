"""Which of a file's columns a name stands for."""

import json

import pyarrow as pa
import pytest
from reading import csv_of, read, saved

from raydist import InputError
from raydist.data.sources import json_lines


@pytest.mark.parametrize(("has", "lacks"), [("x1_1", "x11"), ("t-1", "t1"), ("x_1_2", "x_12")])
def test_a_like_name_is_not_a_missing_column(tmp_path, has, lacks):
    with pytest.raises(InputError, match=f"names the column '{lacks}'"):
        read(saved(tmp_path, {"a.csv": f"{has},y\n1,2\n"}), features=[lacks])


@pytest.mark.parametrize("kind", ["csv", "parquet", "jsonl"])
def test_a_column_does_not_stand_in_for_its_twin(tmp_path, kind):
    def file(**row):
        table = pa.table({name: [each] for name, each in row.items()})
        return {"csv": csv_of(**table.to_pydict()), "parquet": table, "jsonl": json.dumps(row)}[
            kind
        ]

    saved(tmp_path, {f"a.{kind}": file(t=1, T=300), f"b.{kind}": file(T=400)})
    for features in (None, ["t"], ["t", "T"]):
        with pytest.raises(InputError, match=rf"b.{kind}.*'t'"):
            read(tmp_path, features=features)
    assert read(tmp_path, features=["t", "T"], defaults={"t": -1}) == {
        "t": [1, -1],
        "T": [300, 400],
    }


@pytest.mark.parametrize("apart", [False, True], ids=["one_file", "two_files"])
def test_a_late_key(tmp_path, monkeypatch, warnings_logged, apart):
    monkeypatch.setattr(json_lines, "_BLOCK_CHARS", 500)
    assert_a_late_column_is_read_if_named_and_else_reported(
        tmp_path, warnings_logged, "jsonl", lambda rows: "\n".join(map(json.dumps, rows)), apart
    )


def assert_a_late_column_is_read_if_named_and_else_reported(
    folder, warnings_logged, extension, encode, apart
):
    rows = [{"x": at, **({"late": 7} if at >= 400 else {})} for at in range(402)]
    files = [rows[:400], rows[400:]] if apart else [rows]
    saved(folder, {f"{at}.{extension}": encode(file) for at, file in enumerate(files)})
    wanted = {"x": list(range(402)), "late": [0] * 400 + [7, 7]}
    assert read(folder, defaults={"late": 0}) == wanted
    assert read(folder, features=["x", "late"], defaults={"late": 0}) == wanted
    assert list(read(folder, features=["x"])) == ["x"]
    assert not warnings_logged()
    assert list(read(folder)) == ["x"]
    assert "left out: 'late'. To read one" in warnings_logged()[0]
    with pytest.raises(InputError, match=r"column 'late', row 0 .*null"):
        read(folder, features=["late"])
    with pytest.raises(InputError, match=r"names the column 'never'.*'late'"):
        read(folder, features=["never"])
