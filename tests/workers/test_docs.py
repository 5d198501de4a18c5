"""The code in the README and the manual runs, and the manual names all that is public."""

import re

import pytest
from test_scripts import ROOT

import raydist

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.M | re.S))


@pytest.mark.parametrize(
    "page", [each for each in PAGES[1:] if code_in(each)], ids=lambda each: each.name
)
def test_samples_run(make_trainer, tmp_path, monkeypatch, page):
    """Each page goes on from the README's example. The workers are the tests' shared ones."""
    monkeypatch.chdir(tmp_path)
    # AutoGraph reads a step's source from its file.
    script = tmp_path / "samples.py"
    script.write_text(code_in(PAGES[0]) + "\n" + code_in(page))
    exec(compile(script.read_text(), script, "exec"), {"__name__": "__main__"})
    assert len(list(tmp_path.glob("runs/*/checkpoints"))) > 1


def test_the_reference_has_every_public_name_and_argument():
    import inspect

    text = (ROOT / "docs/api.md").read_text()
    owners = [
        getattr(module, name) for module in (raydist, raydist.hooks) for name in module.__all__
    ]
    owners += [each for name, each in vars(raydist.Trainer).items() if not name.startswith("_")]
    for owner in filter(callable, owners):
        is_error = isinstance(owner, type) and issubclass(owner, Exception)
        names = {owner.__name__, *(() if is_error else inspect.signature(owner).parameters)}
        assert names - {"self", "args", "kwargs"} <= set(re.findall(r"\w+", text))


@pytest.mark.parametrize("page", PAGES, ids=lambda each: each.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles
            ]
