"""Checksums of rows, and descriptions of the user's code."""

import argparse
import collections
import dataclasses
import functools
import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydist.data import columns as cols
from raydist.recipe import code, phases, rows
from raydist.recipe.rows import Checksum

ROWS = st.lists(
    st.tuples(
        st.integers(-(2**63), 2**63 - 1),
        st.floats(width=32, allow_nan=False),
        st.text(max_size=9),
        st.lists(st.integers(0, 255), max_size=6),
    ),
    min_size=1,
    max_size=12,
)


def checksum(table, first=0, *, packs_text=False):
    """Lists of one length become a plain array, as they do in a block."""
    ids, numbers, texts, lists = zip(*table, strict=True)
    pixels = np.array([pixel for each in lists for pixel in each], np.uint8)
    columns = {
        "id": np.array(ids),
        "number": np.array(numbers, "f4" if packs_text else "f8"),
        "text": pa.array(["", *texts])[1:] if packs_text else cols.objects(texts),
        "list": cols.from_lengths(pixels, np.array(list(map(len, lists)))),
    }
    return rows.checksum(list(columns.items())[:: -1 if packs_text else 1], first)


@given(ROWS, st.sets(st.integers(1, 11)), st.randoms())
def test_a_checksum_is_the_same_however_the_rows_are_cut_and_held(table, cuts, random):
    edges = sorted({0, len(table), *(cut for cut in cuts if cut < len(table))})
    parts = [checksum(table[a:b], a, packs_text=True) for a, b in itertools.pairwise(edges)]
    random.shuffle(parts)
    assert sum(parts, Checksum()) == checksum(table)


@given(ROWS, st.data())
def test_a_checksum_tells_a_changed_value_from_a_moved_row(table, data):
    at, column = data.draw(st.integers(0, len(table) - 1)), data.draw(st.integers(0, 3))
    other = data.draw(ROWS)[0][column]
    edited = [*table[:at], (*table[at][:column], other, *table[at][column + 1 :]), *table[at + 1 :]]
    assert (checksum(edited).unordered == checksum(table).unordered) == (
        repr(edited) == repr(table)
    )
    turned = checksum(table[::-1])
    assert turned.unordered == checksum(table).unordered
    assert (turned.ordered == checksum(table).ordered) == (repr(table) == repr(table[::-1]))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1"])
def test_swapped_and_negated_values_dont_cancel(dtype):
    eye = np.eye(4, dtype=dtype) + 1
    tables = [eye, -eye, eye[:, ::-1], eye * np.array([-1, -1, 1, 1], dtype)]
    whole = [rows.checksum([("x", each), ("id", np.arange(4))], 0).unordered for each in tables]
    apart = [
        rows.checksum([*zip("abcd", each.T, strict=True), ("id", np.arange(4))], 0)
        for each in tables
    ]
    assert len({*whole}) == len({each.unordered for each in apart}) == 4


def test_the_stored_checksum_never_changes():
    table = [(1, 0.5, "é", [1, 2, 3, 4, 5]), (-2, 3.0, "", [])]
    assert checksum(table) == Checksum([[0, 2]], 10484254670979962913, 14130239046433942239)


@given(st.sets(st.integers(0, 20)), st.integers(0, 20), st.integers(1, 9))
def test_a_range_is_parted_into_what_is_covered_and_what_is_missing(known, start, length):
    total = sum((Checksum([[row, row + 1]]) for row in known), Checksum())
    wanted = set(range(start, start + length))
    for parts, expected in (total.covered, wanted & known), (total.missing, wanted - known):
        assert [row for part in parts(start, start + length) for row in range(*part)] == sorted(
            expected
        )


SCRIPT = """
SCALE, WORDS, seen, counts = 2, {"b", "a"}, [], {"calls": 0}
TOKEN, FOLDER = "hunter2", "/data/first"

def helper(x, power=2):
    return x**power * args.factor

class Transform:
    offset = 1

    def __call__(self, batch):
        total = [helper(x) for x in batch if x not in WORDS]
        seen.append(total)
        counts["calls"] += 1
        self.last = total
        return SCALE * sum(total) + self.offset, self.last, TOKEN, FOLDER

    def plot(self):
        return "bars"
"""


def described(*edit, calls=0, **flags):
    space = {
        "args": argparse.Namespace(**{"factor": 3, "epochs": 5, **flags}),
        "__name__": "__main__",
    }
    exec(SCRIPT.replace(*edit) if edit else SCRIPT, space)
    transform = space["Transform"]()
    for _ in range(calls):
        transform([1])
    return code.Describer().describe({"transform": functools.partial(transform)})


@pytest.mark.parametrize(
    "describe",
    [
        lambda: described(epochs=9),
        lambda: described(calls=2),
        lambda: described(
            "        total =", '        """Adds up."""\n\n        # Twice.\n        total ='
        ),
        lambda: described("total", "summed"),
        lambda: described("bars", "lines"),
        lambda: described('"b", "a"', '"a", "b"'),
        lambda: described("/data/first", "/mnt/copy"),
        lambda: described("SCALE, WORDS, seen, counts = 2", "SCALE, WORDS, seen, counts = 2.0"),
    ],
)
def test_what_leaves_the_result_alone_is_no_change(describe):
    assert phases.changes(described(), describe()) == {}


@pytest.mark.parametrize(
    ("describe", "phrase"),
    [
        (lambda: described(factor=4), "args.factor was 3 and is now 4"),
        (lambda: described("= 2,", "= 5,"), "SCALE was 2 and is now 5"),
        (lambda: described("offset = 1", "offset = 0"), "offset was 1 and is now 0"),
        (lambda: described("power=2", "power=3"), "helper.defaults was [2] and is now [3]"),
        (lambda: described("x**power", "x*power"), "helper has changed"),
        (lambda: described("not in", "in"), "the code of transform.func.__call__ has changed"),
        (lambda: described('"b", "a"', '"b", "c"'), "WORDS has changed"),
    ],
)
def test_an_edit_is_named(describe, phrase):
    (change,) = phases.changes(described(), describe()).values()
    assert change.endswith(phrase)


Options = collections.namedtuple("Options", "power run")


@dataclasses.dataclass(slots=True)
class Slotted:
    power: int
    run: float


@pytest.mark.parametrize("kind", [Options, Slotted, argparse.Namespace])
def test_only_the_named_fields_of_options_count(kind):
    def of(**fields):
        options = kind(**fields)
        return code.Describer().describe({"loss": lambda x: x**options.power})

    assert of(power=2, run=0.1) == of(power=2, run=0.2) != of(power=3, run=0.1)


def test_a_dict_that_is_searched_counts_whole():
    def of(**weights):
        return code.Describer().describe({"loss": lambda key: weights[key] + weights["l2"]})

    assert of(l1=1, l2=1) == of(l1=1, l2=1) != of(l1=9, l2=1)


def test_text_that_the_code_names_is_not_stored():
    assert "hunter2" not in str(described()) and described() != described("hunter2", "other")


def test_code_of_another_python_is_not_compared():
    old = {name: value.replace("@Python 3", "@Python 2") for name, value in described().items()}
    new = described("x**power", "x*power", factor=4)
    assert len(phases.changes(old, new)) == 1 and len(phases.of_other_versions(old, new)) == 2
