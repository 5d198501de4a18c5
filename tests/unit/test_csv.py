"""What is guessed of a CSV file, what is refused, and how `Csv` overrules each guess."""

import csv
import io
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import read, saved

import raydist
from raydist import Csv, InputError


@pytest.fixture
def file(tmp_path):
    def write(content, name="a.csv"):
        return saved(tmp_path, {name: content}) / name

    return write


def notes(delimiter, odd):
    texts = [odd.get(at, f"note {at}") for at in range(300)]
    lines = [f"n{delimiter}text", *(f"{at}{delimiter}{each}" for at, each in enumerate(texts))]
    return "\n".join(lines), {"n": list(range(300)), "text": texts}


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("row", [0, 10, 200, 299])
def test_an_unclosed_quote_is_named_with_its_line(file, delimiter, row):
    content, rows = notes(delimiter, {row: '"so it begins'})
    with pytest.raises(InputError, match=rf"a.csv, line {row + 2}: a quote is not closed.*=False"):
        read(file(content))
    assert read(Csv(file(content), quote=False)) == rows


@pytest.mark.parametrize("delimiter", ",\t")
def test_two_stray_quotes_do_not_swallow_the_rows_between(file, delimiter):
    content, rows = notes(delimiter, {100: '"wide', 150: 'disk of 5"'})
    with pytest.raises(InputError, match=r"line 102: a quote runs on to line 152.*quote=False"):
        read(file(content))
    assert read(Csv(file(content), quote=False)) == rows
    assert len(read(Csv(file(content), quote='"'))["n"]) == 250


@pytest.mark.parametrize("between", ["ham,plain", "ham,plain\n", ",plain"])
def test_stray_quotes_are_refused_among_text_labels_and_blank_lines(file, between):
    lines = ["y,text", 'spam,"big', *[between] * 20, 'ham,disk of 5"', "ham,last"]
    with pytest.raises(InputError, match="line 2: a quote runs on"):
        read(file("\n".join(lines)), features=["text"])


def test_columns_of_numbers_tell_a_few_swallowed_rows_from_a_cell(file, warnings_logged):
    address = 'n,at,y\n0,"Flat 2, Main St\n12, London",1\n'
    assert read(file(address))["at"] == ["Flat 2, Main St\n12, London"]
    assert not warnings_logged()
    with pytest.raises(InputError, match="line 3: a quote runs on to line 4"):
        read(file('n,text\n0,plain\n1,"big\n2,of 5"\n'))


@pytest.mark.parametrize("content", ['n,at\na,"Flat 2\n12, London"\n', 'n\n"big\nplain\nof 5"\n'])
def test_a_cell_that_could_be_a_few_rows_is_one_with_a_warning(file, warnings_logged, content):
    assert len(read(Csv(file(content), quote='"'))["n"]) == 1
    assert not warnings_logged()
    assert len(read(file(content))["n"]) == 1
    assert "line 2: a quote runs on" in warnings_logged()[0]


@pytest.mark.parametrize(
    ("content", "options", "rows"),
    [
        (
            "0,5;1,5;0\n2,5;3,5;1\n",
            {"names": [*"aby"]},
            {"a": [0.5, 2.5], "b": [1.5, 3.5], "y": [0, 1]},
        ),
        ("a, cm;y\n0,5;0\n2,5;1\n", {}, {"a, cm": [0.5, 2.5], "y": [0, 1]}),
        ("a, b\ty\nc, d\t1\n", {}, {"a, b": ["c, d"], "y": [1]}),
        ("a,\ty\n1,\t2\n", {}, {"a": [1], "y": [2]}),
    ],
)
def test_a_comma_on_every_line_need_not_be_the_delimiter(file, content, options, rows):
    assert read(Csv(file(content), **options)) == rows


def test_the_header_of_a_pandas_series_is_no_title(file):
    assert read(file(",a\n0,5\n1,6\n"))["a"] == [5, 6]


CELLS = st.text('ab ,;"\n\té', min_size=1).map(lambda each: f"x{each}y")


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_what_a_csv_writer_quotes_is_read_back(tmp_path_factory, rows, delimiter):
    content = io.StringIO()
    written = [(at, *row) for at, row in enumerate(rows)]
    csv.writer(content, delimiter=delimiter).writerows([("n", "one", "two"), *written])
    found = read(saved(tmp_path_factory.mktemp("quoted"), {"a.csv": content.getvalue()}))
    assert list(zip(*found.values(), strict=True)) == written


def prices(bad):
    return "size,price\n" + "".join(f"{at},{bad if at == 70 else at * 1.5}\n" for at in range(99))


@pytest.mark.parametrize("bad", ["?", "12 5", "$4", "#DIV/0!"])
def test_one_bad_cell_does_not_turn_a_label_into_classes(file, bad):
    path = file(prices(bad))
    with pytest.raises(InputError, match=r"column 'price', row 70 \(line 72\)") as caught:
        read(path, label="price")
    assert f"{bad!r} is not a number" in str(caught.value)
    assert "Csv(path, types={'price': 'string'})" in str(caught.value)
    assert len(set(read(Csv(path, types={"price": "string"}), label="price")["price"])) == 99


def test_a_bad_cell_in_a_feature_is_named(file, warnings_logged):
    path = file(prices("?"))
    assert read(path)["price"][70] == "?"
    assert "row 70 (line 72): '?' is not a number" in warnings_logged()[0]
    for options, source in (
        ({"defaults": {"price": 0.0}}, path),
        ({"weight": "price"}, path),
        ({}, Csv(path, types={"price": float})),
    ):
        with pytest.raises(InputError, match=r"row 70 \(line 72\): '\?' is not a number, but"):
            read(source, **options)


def test_a_line_is_counted_with_titles_blanks_and_breaks_in_cells(file):
    path = file('Prices\n\nname,price\n"two\nlines",1\n\nb,2\nc,x\n')
    with pytest.raises(InputError, match=r"row 2 \(line 8\): 'x'"):
        read(Csv(path, types={"price": "int64"}))


def test_classes_that_are_partly_numbers_are_classes(file, warnings_logged):
    path = file("x,doors\n" + "1,2\n2,4\n3,5more\n" * 9)
    assert read(path, label="doors")["doors"][:3] == [0, 1, 2]


@pytest.mark.parametrize("other", ["Café", "café.", "cafe\u0301"])
def test_a_class_that_is_spelt_in_two_ways_is_refused(file, other):
    path = file(f"x,place\n1,café\n2,bar\n3,{other}\n")
    assert read(path, label="place", classes=["bar", "café", other])["place"] == [1, 0, 2]
    with pytest.raises(InputError, match=r"are two classes.*classes=") as caught:
        read(path, label="place")
    assert f"{other!a}" in str(caught.value)


@pytest.mark.parametrize(
    "labels",
    [["A", "a"], ["The", "the", *(f"w{at}" for at in range(99))], ["false", "true", "unproven"]],
)
def test_classes_that_may_be_meant_so_get_a_warning(file, warnings_logged, labels):
    rows = read(file("x,y\n" + "".join(f"1,{each}\n" for each in labels)), label="y")
    assert len(set(rows["y"])) == len(labels)
    assert "classes=[...]" in warnings_logged()[0]


@pytest.mark.parametrize(
    ("labels", "shown"),
    [
        (["True", "False", "?"], "'?' beside true and false"),
        ([f"${at}.50" for at in range(30)], "such as '$0.50'"),
        ([f"{at}%" for at in range(30)], "such as '0%'"),
    ],
)
def test_a_label_that_seems_not_meant_as_classes_is_refused(file, labels, shown):
    path = file("x,y\n" + "".join(f"1,{each}\n" for each in labels))
    with pytest.raises(InputError, match=re.escape(shown)):
        read(path, label="y")
    assert read(path, label="y", classes=labels)["y"] == list(range(len(labels)))


def test_a_quantity_that_is_stored_as_text_is_no_label_of_classes():
    with pytest.raises(InputError, match=r"all but '\?' are numbers"):
        read({"x": range(31), "y": [*map(str, range(30)), "?"]}, label="y")


HEADLESS = {
    "numbers": "5.1,3.5,0\n4.9,3.0,1\n6.2,2.8,1\n",
    "numbers_and_a_class": "5.1,3.5,setosa\n4.9,3.0,setosa\n6.2,2.8,virginica\n",
    "a_class_first": "M,0.455,15\nF,0.53,9\nI,0.33,7\n",
    "only_classes": "vhigh,small,unacc\nvhigh,big,acc\nlow,small,unacc\n",
    "one_row": "1.5,2.5,3.5\n",
    "a_missing_cell": "39,NA,x\n50,3,y\n38,4,x\n",
}


@pytest.mark.parametrize("kind", HEADLESS)
@pytest.mark.parametrize("options", [{}, {"label": "c"}])
def test_a_file_with_no_header_is_refused_until_it_has_names(file, kind, options):
    path = file(HEADLESS[kind])
    with pytest.raises(InputError, match=r"line 1 looks like data, not a header.*names=\[...\]"):
        read(path, **options)
    rows = read(Csv(path, names=["a", "b", "c"]), features=["a"])
    assert len(rows["a"]) == HEADLESS[kind].count("\n")


def test_a_missing_column_mentions_the_header(file):
    with pytest.raises(InputError, match=r"names the column 'y'.*has no header.*names="):
        read(file("ham,see you\nspam,win now\neggs,not yet\n"), label="y")


@pytest.mark.parametrize(
    ("header", "options"),
    [("0,1,2", {}), ("town,2023,2024", {"label": "2024"}), ("x1,x2,y", {}), ("1st,2nd,3", {})],
)
def test_headers_with_numbers_in_them_are_headers(file, warnings_logged, header, options):
    first = "a" if "town" in header else "7"
    rows = read(file(f"{header}\n{first},8,9\n{first},5,6\n"), **options)
    assert {name: len(each) for name, each in rows.items()} == dict.fromkeys(header.split(","), 2)
    assert not warnings_logged()


@pytest.mark.parametrize("header", ["0,1", "2019,2020"])
def test_years_and_pandas_numbers_are_a_header_with_a_warning(file, warnings_logged, header):
    assert list(read(file(f"{header}\n7,8\n"))) == header.split(",")
    assert "It is taken as the header" in warnings_logged()[0]


@pytest.mark.parametrize("content", ["0,1\n1,1\n0,0\n", "1990,2004\n1985,2011\n"])
def test_a_first_row_is_no_header_above_values_like_its_own(file, content):
    with pytest.raises(InputError, match="line 1 looks like data"):
        read(file(content))


def test_names_do_not_make_a_row_of_a_header(file):
    with pytest.raises(InputError, match="has a header on line 1, and names is for files"):
        read(Csv(file("a,b\n1,2\n"), names=["a", "b"]))
    with pytest.raises(InputError, match="it has 2 cells, but names has 3"):
        read(Csv(file("1,2\n3,4\n"), names=["a", "b", "c"]))


def test_codes_are_numbers_with_a_warning_unless_their_type_is_given(file, warnings_logged):
    path = file("zip,n\n01234,1\n99501,2\n")
    assert read(Csv(path, types={"zip": str}))["zip"] == ["01234", "99501"]
    assert read(Csv(path, types={"ZIP": "int32"}))["zip"] == [1234, 99501]
    assert not warnings_logged()
    assert read(path)["zip"] == [1234, 99501]
    (warning,) = warnings_logged()
    assert "'01234' loses its leading zeros" in warning
    assert "Csv(path, types={'zip': 'string'})" in warning


@pytest.mark.parametrize(
    ("content", "options", "rows"),
    [
        ("a:b\n1:2\n", {"delimiter": ":"}, {"a": [1], "b": [2]}),
        ("a;b\n1.234;1\n", {"decimal": "."}, {"a": [1.234], "b": [1]}),
        ("a;b\n1.234;1\n", {"decimal": ","}, {"a": [1234], "b": [1]}),
        ("a,b\n'x, y',2\n", {"quote": "'"}, {"a": ["x, y"], "b": [2]}),
        ('a,b\n"x",2\n', {"quote": False}, {"a": ['"x"'], "b": [2]}),
        ("a,b\n1,0\n", {"types": {"a": np.float32, "b": bool}}, {"a": [1.0], "b": [False]}),
        ("a,b\nNA,true\n", {"types": {"a": "string", "b": str}}, {"a": ["NA"], "b": ["true"]}),
    ],
)
def test_each_guess_can_be_overruled(file, content, options, rows):
    found = read(Csv(file(content, "any.parquet"), **options))
    assert found == rows
    for name, kind in options.get("types", {}).items():
        assert kind in ("string", str) or found[name][0].dtype == kind


@pytest.mark.parametrize(
    ("content", "types", "message"),
    [
        ("a\n1.5\n", {"a": "int64"}, r"column 'a'.*int64.*1\.5"),
        ("a\n300\n", {"a": "int8"}, r"column 'a'.*300"),
        ("a\n2\n", {"a": "bool"}, r"column 'a'.*not all true or false"),
        ("a\n1\n", {"b": "int64"}, r"types names the column 'b'"),
    ],
)
def test_a_type_that_does_not_hold_is_refused(file, content, types, message):
    with pytest.raises(InputError, match=message):
        read(Csv(file(content), types=types))


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": ", "},
        {"delimiter": "'", "quote": "'"},
        {"encoding": "klingon"},
        {"encoding": "hex"},
        {"decimal": ";"},
        {"quote": ""},
        {"names": "ab"},
        {"names": ["a", "a"]},
        {"types": ["a"]},
        {"types": {"a": "date"}},
        {"missing": [-999]},
        {"missing": {"a": "?"}},
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(raydist.ConfigError, match=next(iter(options))):
        Csv("a.csv", **options)


def test_a_csv_is_shown_as_it_was_called_but_for_secrets():
    shown = repr(Csv("s3://key:hush@bucket/a.csv", quote=False))
    assert "hush" not in shown and shown.endswith("bucket/a.csv', quote=False)")


WESTERN = ["Zürich", "São Paulo", "Besançon", "Málaga", "Ærøskøbing", "Genève", "£5 café"]
OTHER = {
    "cp1250": ["Příliš žluťoučký kůň", "Český Krumlov", "Žďár nad Sázavou", "Přerov u řeky"],
    "cp1251": ["Москва", "Нижний Новгород", "Екатеринбург", "Санкт-Петербург"],
    "cp1253": ["Η πόλη είναι στην ακτή", "Το λιμάνι της Πάτρας", "Από την Αθήνα με το τρένο"],  # noqa: RUF001
    "shift_jis": ["東京都の天気です", "大阪のたこやき", "きょうとのお寺", "さっぽろの雪まつり"],
    "gbk": ["北京的天气很好", "上海是一个大城市", "广州欢迎你", "深圳发展很快"],
}


def towns(names):
    return "n,town\n" + "".join(f"{at},{each}\n" for at, each in enumerate(names))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "latin-1"])
@pytest.mark.parametrize("plain", [0, 30_000])
def test_the_usual_encodings_read_unaided(file, warnings_logged, encoding, plain):
    for names in (WESTERN, *([each] for each in WESTERN)):
        names = ["Rome"] * plain + names
        assert read(file(towns(names).encode(encoding)))["town"] == names
    guessed = [each for each in warnings_logged() if "encoding='cp1252'" in each]
    assert len(guessed) == (8 if encoding == "latin-1" else 0)


@pytest.mark.parametrize("cell", ["één", "½", "©", "£", "¼", "Ñ", "ÅÄÖ", "20°", "£ ½ © ¼ µ"])
def test_a_few_latin_1_signs_are_not_taken_for_another_script(file, cell):
    for names in ([cell], [cell] * 200):
        assert read(file(towns(names).encode("latin-1")))["town"] == names


@pytest.mark.parametrize("shift", range(3))
def test_a_character_may_straddle_any_block(file, shift):
    names = ["x" * (shift + 1), *["東京都の天気です" * 9] * 2000]
    assert read(file(towns(names)))["town"] == names


@pytest.mark.parametrize("encoding", OTHER)
def test_another_code_page_is_refused_until_it_is_named(file, encoding):
    path = file(towns(OTHER[encoding]).encode(encoding))
    with pytest.raises(InputError, match=r"a.csv is not UTF-8.*Csv\(path, encoding='"):
        read(path)
    assert read(Csv(path, encoding=encoding))["town"] == OTHER[encoding]


def test_bytes_that_do_not_fit_the_encoding_are_shown(file):
    mixed = towns(["Zürich"] * 30_000).encode() + "1,Genève\n".encode("latin-1")
    with pytest.raises(InputError, match=r"not all utf-8: it has the byte 0xe8 after .*1,Gen'"):
        read(file(mixed))
