"""The manual names all that is public, and its links lead somewhere."""

import re

import pytest
from processes import ROOT

import raydist

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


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


@pytest.mark.parametrize("page", ["architecture.md", "partitioner.md", "contributing.md"])
def test_the_pages_on_the_code_name_only_what_exists(page):
    prose = re.sub(r"(?s)```.*?```", "", (ROOT / "docs" / page).read_text())
    quoted = re.findall(r"`([^`]+)`", prose)
    paths = [each for each in quoted if re.fullmatch(r"[\w/]+/(\w+\.py)?", each)]
    tops = ROOT, ROOT / "raydist"
    missing = {each for each in paths if not any((top / each).exists() for top in tops)}
    assert paths
    assert missing <= {"build/tests/"}
    files = [*(ROOT / "raydist").rglob("*.py"), *(ROOT / "tests").glob("*.py")]
    files += (ROOT / "tests/local/partition").glob("*.py")
    source = "".join(path.read_text() for path in files)
    classes = dict(re.findall(r"(?ms)^class (\w+)(.*?)(?=^\S|\Z)", source))
    for owner, member in re.findall(r"`([A-Z]\w+)(?:\.(\w+))?[`(]", prose):
        assert owner in source
        assert not member or f"def {member}(" in classes[owner], f"{owner}.{member}"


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
