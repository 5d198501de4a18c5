"""Rules on how the source is laid out."""

import ast
import collections
import graphlib
import importlib.metadata
import re
import sys
import tomllib
from pathlib import Path

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import raydist
from raydist.cluster import stalls
from raydist.driver.executor import Executor
from raydist.hooks import Context
from raydist.messages import ModelFactory
from raydist.worker.worker import Worker

SOURCE = Path(raydist.__file__).parent
TREES = {
    path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text())
    for path in SOURCE.rglob("*.py")
}


def nodes_of(*kinds):
    return [
        (file, node) for file in TREES for node in ast.walk(TREES[file]) if isinstance(node, kinds)
    ]


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("raydist", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


def test_no_folder_has_more_than_25_modules():
    sizes = collections.Counter(
        path.parent for top in (SOURCE, SOURCE.with_name("tests")) for path in top.rglob("*.py")
    )
    assert {folder: size for folder, size in sizes.items() if size > 25} == {}


def test_ready_hooks_use_only_what_any_hook_can():
    used = {
        node.attr
        for path in (SOURCE / "hooks").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "context"
    }
    public = {name for name in vars(Context) if not name.startswith("_")}
    assert "scores" in used
    assert used <= public


def test_the_manual_has_every_member_of_a_hook_and_its_context():
    manual = (SOURCE.parent / "docs/hooks.md").read_text()
    # A member counts where it heads a piece of inline code, or is in the outline of a job.
    outline = re.search(r"```text\n(.*?)```", manual, re.S)[1]
    inline = re.findall(
        r"`(?:with )?(?:context\.)?(\w+)[^`\n]*`", re.sub(r"(?s)```.*?```", "", manual)
    )
    for owner, named in (Context, inline), (raydist.Hook, inline + re.findall(r"\w+", outline)):
        assert [name for name in vars(owner) if name[0] != "_" and name not in named] == []


def test_only_the_executor_writes_its_fields():
    fields = vars(Executor(ModelFactory(print, raydist.Config()), None, None, raydist.Recovery()))
    writes = [
        f"{file}:{node.lineno}"
        for file, node in nodes_of(ast.Attribute)
        if isinstance(node.ctx, ast.Store)
        and node.attr in fields
        and ast.unparse(node.value) != "self"
    ]
    assert writes == []


def test_one_name_means_one_class():
    files = collections.defaultdict(list)
    for file, node in nodes_of(ast.ClassDef):
        files[node.name.lstrip("_")].append(file)
    assert {name: each for name, each in files.items() if len(each) > 1} == {}


def test_docstrings_are_sentences():
    """One begins with a verb, or for a class or a module it may be a definition. This is a floor."""
    verb = r"(?!(Its|This|As|Unless|Besides|Towards|Across)\b)[A-Z][a-z-]+s\b(?! of\b|')"
    definition = r"(An?|The|This) [^.]*\b(is|are)\b"
    faults = []
    for file, node in nodes_of(ast.Module, ast.ClassDef, ast.FunctionDef):
        text = ast.get_docstring(node) or ""
        is_function = isinstance(node, ast.FunctionDef)
        begins_well = re.match(verb if is_function else f"{verb}|{definition}", text)
        if (text or not is_function) and not (begins_well and text.split("\n\n")[0].endswith(".")):
            faults.append(f"{file}:{getattr(node, 'lineno', 1)}")
    assert faults == []


@pytest.mark.parametrize("folder", ["raydist", "jobs", "tests"])
def test_each_imported_package_is_declared(folder):
    """One that comes only with another may go in any release of that."""
    project = tomllib.loads((SOURCE.parent / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    chosen = {"raydist": ["keras2", "mlflow"], "jobs": ["examples", "hub"], "tests": extras}[folder]
    wanted = [*project["dependencies"], *(each for extra in chosen for each in extras[extra])]
    declared = {canonicalize_name(Requirement(each).name) for each in wanted}
    paths = list((SOURCE.parent / folder).rglob("*.py"))
    beside = [*paths, *SOURCE.with_name("benchmarks").glob("*.py")] if folder == "tests" else []
    imported = {
        (node.module if isinstance(node, ast.ImportFrom) else alias.name).partition(".")[0]
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    } - {"raydist", *sys.stdlib_module_names, *(path.stem for path in beside)}
    providers = importlib.metadata.packages_distributions()
    assert {"keras", "numpy"} <= imported
    assert {
        module
        for module in imported
        if declared.isdisjoint(map(canonicalize_name, providers.get(module, [module])))
    } == set()


def test_timeouts_name_methods_that_workers_have():
    assert [name for name in (*stalls.STEADY, *stalls.COPYING) if not hasattr(Worker, name)] == []
