"""Jobs on a head with no CPUs, a node that the workers fill, and CPU nodes that come and go.

It runs in a process of its own, and writes what it saw as JSON.
"""

import collections
import functools
import json
import logging
import os
import sys
from pathlib import Path

import pipelines
import pyarrow as pa
import ray
import ray.data
import stepped
from ray.cluster_utils import Cluster
from ray.train import ScalingConfig

import raydist
from raydist.data import order

ROWS, STORE = 1800, 150 << 20


class At(raydist.Hook):
    every_steps = 5

    def __init__(self, by_step):
        self.by_step = by_step

    def after_run(self, context):
        self.by_step.pop(context.step, lambda: None)()


class Jobs:
    def __init__(self, folder):
        self.folder, self.cluster, self.warnings = folder, Cluster(), []
        quick = {
            "health_check_period_ms": 500,
            "health_check_initial_delay_ms": 0,
            "object_manager_pull_timeout_ms": 1000,
            # Each node would start four processes to spill rows, and four to restore them.
            "max_io_workers": 1,
        }
        self.names = {}
        self.add("head", num_cpus=0, include_dashboard=False, _system_config=quick)
        self.add("workers", num_cpus=2, resources={"trainer": 2})
        ray.init(self.cluster.address)
        (folder / "nodes").mkdir()
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self.warnings.append(record.getMessage())
        logging.getLogger("raydist").addHandler(handler)
        order.WINDOW_BYTES = 8000 * 96
        ray.data.range(ROWS, override_num_blocks=30).map_batches(pipelines.heavy).write_parquet(
            folder / "rows"
        )
        scaling = ScalingConfig(num_workers=2, resources_per_worker={"CPU": 1, "trainer": 1})
        self._make = functools.partial(
            raydist.Trainer, stepped.model_fn, params={"dropout": 0.3}, scaling=scaling
        )

    def add(self, name, **options):
        node = self.cluster.add_node(object_store_memory=STORE, **{"num_cpus": 1, **options})
        self.names[node.node_id] = name
        return node

    def train(self, name, faults):
        """An epoch of a stream with a pool, and one of files with tasks."""
        folder, hooks = self.folder, [At(faults)]
        dying = functools.partial(pipelines.dying, folder)
        options = {"label": "y", "batch_size": 12, "shuffle": True}
        stream = raydist.Input(
            lambda: ray.data.read_parquet(folder / "rows").map_batches(dying),
            stream=True,
            features="x",
            transform=functools.partial(pipelines.NotedJitter, folder),
            **options,
        )
        noted = functools.partial(pipelines.noted_jitter, folder)
        files = raydist.Input(folder / "rows", features="x", transform=noted, **options)
        lazy = ray.data.range(240, override_num_blocks=8).map_batches(pipelines.heavy)
        kept = raydist.Input(lazy, features="x", **options)
        arrays = raydist.Input(
            lambda: ray.data.from_blocks([pa.table({"id": range(30)})]).map_batches(
                pipelines.examples
            ),
            stream=True,
            **options,
        )
        with self._make(folder / name) as trainer:
            trainer.train_and_evaluate(stream, kept, epochs=1, hooks=hooks)
            valid = {"kept": kept, "arrays": arrays}
            scores = trainer.train_and_evaluate(files, valid, epochs=2, hooks=hooks).metrics
        marks = list((folder / "nodes").iterdir())
        nodes = collections.Counter(self.names[each.name.partition("-")[0]] for each in marks)
        for each in marks:
            each.unlink()
        weights = [each.tobytes().hex() for each in trainer.variables().values()]
        return {"weights": weights, "scores": scores, "nodes": nodes, "left": list(faults)}


def main(folder):
    jobs = Jobs(folder)
    seen = {"unbroken": jobs.train("unbroken", {})}
    seen["builders"] = len(pipelines.builders(folder))
    nodes = {node.node_id: node for node in map(jobs.add, ("first", "second"))}

    def replace(name):
        """Kills the node that made the newest batch, and so holds rows that are still to come."""
        newest = max((folder / "nodes").iterdir(), key=os.path.getmtime)
        jobs.cluster.remove_node(nodes.pop(newest.name.partition("-")[0]), allow_graceful=False)
        node = jobs.add(name)
        nodes[node.node_id] = node

    faults = {
        5: (folder / "actor").touch,
        60: functools.partial(replace, "third"),
        170: (folder / "task").touch,
        220: functools.partial(replace, "fourth"),
    }
    (folder / "pipeline").touch()
    seen["broken"] = jobs.train("broken", faults)
    seen["traps"] = [name for name in ("actor", "pipeline", "task") if (folder / name).exists()]
    (folder / "seen.json").write_text(json.dumps({**seen, "warnings": jobs.warnings}))
    ray.shutdown()
    jobs.cluster.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
