"""Rules on how the source is laid out."""

import ast
import collections
import graphlib
from pathlib import Path

import grimp

import raydist
from raydist.cluster import stalls
from raydist.hooks import Context
from raydist.worker.worker import Worker

SOURCE = Path(raydist.__file__).parent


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
    names = [name for owner in (Context, raydist.Hook) for name in vars(owner) if name[0] != "_"]
    assert [name for name in names if name not in manual] == []


def test_timeouts_name_methods_that_workers_have():
    assert [name for name in (*stalls.STEADY, *stalls.COPYING) if not hasattr(Worker, name)] == []
