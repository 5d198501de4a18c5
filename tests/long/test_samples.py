"""The code in the README and the manual runs, and so does that of the last release."""

import contextlib
import json

import pytest
import released
from processes import ROOT

from raydist.driver import idle_workers

README = "README.md"
MANUALS = {
    "today": released.samples(ROOT),
    "27ad809": json.loads((released.FIXTURES / "27ad809/samples.json").read_text()),
}
# What a page's code leaves behind, if that is not a checkpoint.
RESULTS = {"predict.md": "runs/predictions/*.parquet", "function.md": "runs/loop/state-2.index"}


def distinct_pages():
    """A page whose code is the same in both manuals runs once."""
    found = {}
    for manual, pages in MANUALS.items():
        for page, code in pages.items():
            found.setdefault(code, pytest.param(manual, page, id=f"{manual}-{page}"))
    return found.values()


def run(code, folder, names, page=README):
    # AutoGraph reads a step's source from its file.
    (script := folder / "samples.py").write_text(code)
    with contextlib.chdir(folder):
        exec(compile(code, script, "exec"), names)
    assert list(folder.glob(RESULTS.get(page, "runs/*/checkpoints/step-*")))
    return names


@pytest.fixture(scope="module")
def after_readme(tmp_path_factory):
    """Returns the names that a manual's README defines. Each README runs once."""
    done = {}

    def names(manual):
        if (code := MANUALS[manual][README]) not in done:
            done[code] = run(code, tmp_path_factory.mktemp("readme"), {"__name__": "__main__"})
            idle_workers.close()
        return dict(done[code])

    return names


@pytest.mark.parametrize(("manual", "page"), distinct_pages())
def test_samples_run(make_trainer, after_readme, tmp_path, manual, page):
    """Each page goes on from the README's example. The workers are the tests' shared ones."""
    names = after_readme(manual)
    if page != README:
        run(MANUALS[manual][page], tmp_path, names, page)
