"""Which lines of a text table are rows, and which of their cells are missing."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import read, saved

from raydist import Csv, Input, InputError
from raydist.data.sources.csv import body, notes

N = {"n": list(range(80)), "y": [3 * at for at in range(80)]}
NUMBERS = "n,y\n" + "".join(f"{at},{3 * at}\n" for at in range(80))
TOWNS = "town,n,y\n" + "".join(f"Le Mans {at},{at},{3 * at}\n" for at in range(80))


@pytest.fixture
def file(tmp_path):
    return lambda content: saved(tmp_path, {"a.txt": content}) / "a.txt"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(body, "MAX_ROW_CHARS", 128)
    monkeypatch.setattr(notes, "TAIL_CHARS", 100)


@pytest.mark.parametrize("full", [range(15), range(0, 80, 2), range(70, 75), []], ids=str)
@pytest.mark.parametrize("features", [None, ["n", "y", "spare"]])
def test_rows_may_leave_off_their_empty_last_cells(file, small_chunks, full, features):
    lines = [f"{at};{3 * at}{';x' * (at in full)}\n" for at in range(80)]
    path = file("Counts\n\nn;y;spare\n" + "".join(lines))
    spare = ["x" if at in full else "-" for at in range(80)]
    assert read(path, features=features, defaults={"spare": "-"}) == {**N, "spare": spare}
    assert read(path, transform=lambda rows, rng: {"n": rows["n"]}) == {"n": N["n"]}


def test_late_short_rows_neither_lose_nor_repeat_a_row(file, small_chunks, warnings_logged):
    odd = {5: "5,15\n,\n \n\n", 9: '9,"\n27"\n', 60: "60\n", 70: "70,210,,\n"}
    path = file("n,y\n" + "".join(odd.get(at, f"{at},{3 * at}\n") for at in range(80)))
    assert read(path, defaults={"y": 180}) == N
    assert "first on line 66" in warnings_logged()[0]


def test_rows_may_end_with_a_delimiter_that_the_header_lacks(file):
    assert read(file(NUMBERS.replace("\n", ",\n").replace("y,", "y"))) == N


@pytest.mark.parametrize("table", [NUMBERS, TOWNS], ids=["numbers", "towns"])
@pytest.mark.parametrize(
    "note",
    [
        "\nSource: the office of statistics\n",
        "\nSource: the office, 2020",
        "Source: the office,,\n",
        ",,\nNotes\n1) Some are estimates, others not.\n\n2020 is provisional.\n",
        "# written on Monday\n",
        "Total{pad},3160,9480\n",
    ],
)
def test_notes_below_a_table_are_passed_over(file, small_chunks, warnings_logged, table, note):
    note = note.replace("{pad},3160", "" if table is NUMBERS else ",3160")
    assert read(file(table + note), features=["n", "y"]) == N
    assert note.strip(",\n")[:5] in warnings_logged()[0]


@pytest.mark.parametrize(
    "last", ["Total,80,240", "Note: none,80,240", "\nLe Havre,80,240", '"a\n\nSource: b c",80,240']
)
def test_a_last_row_is_no_note(file, warnings_logged, last):
    assert read(file(f"{TOWNS}{last}\n"))["n"] == list(range(81))
    assert not warnings_logged()


@pytest.mark.parametrize(
    "table", [TOWNS, TOWNS.replace("\n", "\n\n"), TOWNS.replace(",9,27", ",9")]
)
@pytest.mark.parametrize("cut", ["L", "Le Ma", "Le Mans 80,8", "Note: a", "Le Mans\n", "Total"])
def test_a_line_that_may_be_cut_off_is_refused(file, table, cut):
    with pytest.raises(InputError, match=r"row 80 .*the file may be cut off"):
        read(file(table + cut), features=["town"])


@pytest.mark.parametrize("cut", ["8", "8\n", "\n8"])
@pytest.mark.parametrize("delimiter", ", ")
def test_a_cut_off_line_of_numbers_is_refused(file, cut, delimiter):
    with pytest.raises(InputError, match=r"row 80 .*cut.off"):
        read(file(NUMBERS.replace(",", delimiter) + cut), features=["n"])


SPACED = {
    "one": NUMBERS.replace(",", " "),
    "aligned": "   n     y\n" + "".join(f"{at:4} {3 * at:5} \n" for at in range(80)),
    "ruled": "n    y\n---  ---\n" + "".join(f"{at:<4} {3 * at}\n" for at in range(80)),
    "note": NUMBERS.replace(",", "  ") + "\nSource: here\n",
}


@pytest.mark.parametrize("kind", SPACED)
def test_columns_may_be_separated_by_spaces(file, kind):
    path = file(SPACED[kind])
    assert read(path) == read(path, label="y") == read(Csv(path, delimiter=" ")) == N


def test_what_numpy_saves_is_read(tmp_path):
    path, rows = tmp_path / "a.txt", np.column_stack(list(N.values()))
    for delimiter in " ,":
        np.savetxt(path, rows, header=f"n{delimiter}y", delimiter=delimiter)
        assert read(path, features=["n"], label="y") == N
    for header in ("", "made by hand"):
        np.savetxt(path, rows, fmt="%8.2f", header=header)
        assert read(Csv(path, names=["n", "y"])) == N
        with pytest.raises(InputError, match=r"names=\[...\]"):
            read(path, label="y")


def test_spaces_leave_quoted_and_empty_cells_as_they_are(file):
    rows = read(file('town     y\n"Le  Mans"\t 1\nRome     2\n'), label="y")
    assert rows == {"town": ["Le  Mans", "Rome"], "y": [1, 2]}
    gaps = "a b y\n1  3\n4 5 6\n7 8 9\n"
    assert read(file(gaps), defaults={"b": 0}) == {"a": [1, 4, 7], "b": [0, 5, 8], "y": [3, 6, 9]}
    late = file("a b y\n" + "1 2 3\n" * 70 + "1  3\n1 2 3\n")
    with pytest.raises(InputError, match=r"line 72\): it has 2 cells.*delimiter=' '"):
        read(late, defaults={"b": 0, "y": 0})
    assert read(Csv(late, delimiter=" "), defaults={"b": 0})["b"][70] == 0


@pytest.mark.parametrize(
    ("name", "cells", "wanted"),
    [
        ("full name", ["Jo Bloggs", "Al Smith"], None),
        ("street address", ["12 Main", "3 High"], None),
        ("cost, net", ["2.25", "1.5"], [2.25, 1.5]),
        ("total amount", ["1 234", "22 345"], [1234, 22345]),
    ],
)
def test_one_column_may_have_spaces(file, name, cells, wanted):
    path = file("\n".join([name, *cells]))
    assert read(path) == read(path, features=name) == {name: wanted or cells}


@given(
    st.lists(st.lists(st.sampled_from(["", "x", '"a,\n\nb c"', "p q"]), max_size=3), max_size=40)
)
def test_rows_of_any_lengths_are_read_back(tmp_path_factory, rows):
    rows = [[str(at), *row] for at, row in enumerate([*rows, ["x"] * 3])]
    content = "n,a,b,c\n" + "".join(",".join(row) + "\n" for row in rows)
    folder = saved(tmp_path_factory.mktemp("short"), {"a.csv": content})
    found = read(folder, defaults=dict.fromkeys("abc", ""))
    wanted = [[cell.strip('"') for cell in [*row, "", "", ""][:4]] for row in rows]
    assert [list(map(str, row)) for row in zip(*found.values(), strict=True)] == wanted


WORDS = 'n,s\n0,NA\n,\n1,"NA"\n2, NULL\n3,None\n4,n/a\n5,?\n'


@pytest.mark.parametrize("content", [WORDS, WORDS.replace("\n,\n", "\n").replace(",", " ")])
def test_a_bare_word_for_a_missing_value_takes_the_default(file, content):
    assert read(file(content), defaults={"s": "-"})["s"] == ["-", "NA", "-", "None", "-", "?"]
    assert read(file(content), features="s")["s"] == ["NA", "NA", "NULL", "None", "n/a", "?"]


def test_quotes_are_told_in_every_chunk(file, small_chunks):
    cells = ['"NA"' if at % 7 else "NA" for at in range(80)]
    path = file("n,s\n" + "".join(f"{at},{cell}\n" for at, cell in enumerate(cells)))
    assert read(path, defaults={"s": "-"})["s"] == ["NA" if at % 7 else "-" for at in range(80)]


def test_stated_words_are_missing_in_any_column(file):
    path = file('n,s\n-999,NA\nNA,"?"\n?,?\n3,a\n')
    found = read(Csv(path, missing=["?", "-999"]), defaults={"n": 0, "s": "-"})
    assert found == {"n": [0, 0, 0, 3], "s": ["NA", "-", "-", "a"]}
    with pytest.raises(InputError, match=r"column 's', row 1 .*null"):
        read(Csv(path, missing="?"), features="s")


@pytest.mark.parametrize("word", ["NA", "NULL"])
def test_a_label_that_may_be_missing_is_no_class_unless_it_is_said_to_be(file, word):
    path = file(f"x,y\n1,F\n,\n2,M\n3,{word}\n")
    for options in ({}, {"classes": ["F", "M"]}, {"transform": lambda rows, rng: rows}):
        with pytest.raises(InputError, match=rf"line 5\): the label is '{word}'.*missing=\[\]"):
            read(path, label="y", **options)
    assert Input(Csv(path, missing=[]), label="y").class_names() == ["F", "M", word]
    assert read(path, label="y", classes=[word, "F", "M"])["y"] == [1, 2, 0]
    assert Input(path, label="y", defaults={"y": "X"}).class_names() == ["F", "M", "X"]
    quoted = file(f'x,y\n1,"F"\n2,"{word}"\n')
    assert Input(quoted, label="y").class_names() == ["F", word]
