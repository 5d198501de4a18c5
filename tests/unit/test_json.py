"""JSON arrays of records, fields whose values differ in type, and the limit on nesting."""

import json

import pytest
from reading import read, saved

from raydist import InputError
from raydist.data.sources import json_lines

ROWS = [{"x": at, "s": f'"], {{\\{at}\n'} for at in range(40)]
FORMS = {"lines": lambda rows: "\n".join(map(json.dumps, rows)), "array": json.dumps}


@pytest.fixture(params=[37, 1 << 20], ids=["blocks", "whole"])
def file(request, tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_BLOCK_CHARS", request.param)
    return lambda content: saved(tmp_path, {"a.json": content}) / "a.json"


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_of_records(file, indent):
    found = read(file(f"\n {json.dumps(ROWS, indent=indent)}\n"))
    assert found == {name: [row[name] for row in ROWS] for name in "xs"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(ROWS)[:-1], "line 1, where the file ends.*closing ] is missing"),
        (json.dumps(ROWS, indent=1)[:-12], r"line 160, .*Unterminated string"),
        (json.dumps(ROWS) * 2, "more follows the array"),
        ('[{"x": 1},\n{"x": 2}\n{"x": 3}]', "line 3, at .*a comma"),
        ("[]", "has no rows"),
    ],
    ids=range(5),
)
def test_a_broken_array_is_refused(file, content, message):
    with pytest.raises(InputError, match=message):
        read(file(content))


MIXED = [[1, "noon"], [{"at": 1}, {"at": "noon"}], [[1], {"a": 2}], [True, 2, None], [[1, 2], 3]]


@pytest.mark.parametrize("values", MIXED, ids=range(len(MIXED)))
@pytest.mark.parametrize("form", FORMS)
def test_a_field_may_vary_in_type_unless_a_model_takes_it(file, form, values):
    rows = [{"x": at, "meta": values[at * len(values) // 12]} for at in range(12)]
    path, wanted = file(FORMS[form](rows)), {"x": list(range(12))}
    assert read(path, features="x") == wanted
    assert read(path, transform=lambda batch, rng: {"x": batch["x"]}) == wanted
    with pytest.raises(InputError, match="column 'meta'"):
        read(path)


@pytest.mark.parametrize("values", MIXED[:4], ids=range(4))
def test_a_transform_gets_mixed_values_as_they_are(file, values):
    metas = [value for value in values for _ in range(5)]
    path = file(FORMS["lines"]({"x": 1, "meta": meta} for meta in metas))
    found = read(path, transform=lambda batch, rng: {"meta": list(map(repr, batch["meta"]))})
    assert found == {"meta": list(map(repr, metas))}


@pytest.mark.parametrize("opening", ["[", '{"a":'])
@pytest.mark.parametrize("layout", ["{}\n{}\n", "[{},\n{}]"], ids=["lines", "array"])
def test_nesting_has_a_limit(file, opening, layout):
    def nested(levels):
        inner = opening * (levels - 1) + "1" + ("]" if opening == "[" else "}") * (levels - 1)
        first = json.dumps({"x": 1, "s": "[" * 200})
        return file(layout.format(first, f'{{"x": 2, "deep": {inner}}}'))

    assert read(nested(100), features="x") == {"x": [1, 2]}
    assert read(nested(100), transform=lambda batch, rng: {"x": batch["x"]}) == {"x": [1, 2]}
    for levels in (101, 900, 5000):
        with pytest.raises(
            InputError, match=r"(line|record) 2.*deeper than the limit of 100 levels"
        ):
            read(nested(levels), features="x")
