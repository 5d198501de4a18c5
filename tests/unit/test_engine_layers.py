"""The engine's subpackages import one way."""

import grimp


def test_no_subpackage_imports_one_above_it():
    graph = grimp.build_graph("raydist", cache_dir=None)
    layers = [
        "engine",
        "shipping",
        {"state", "step"},
        "model",
        "sharding",
        "inputs",
        "partition",
        "comm",
        "layers",
        "compat",
        "types",
    ]
    assert not graph.find_illegal_dependencies_for_layers(layers, containers={"raydist.engine"})
