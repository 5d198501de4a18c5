"""Ray Datasets and transforms. Input tasks import this, so it stays free of TensorFlow."""

import functools
import os
import time
import uuid

import numpy as np
import traps


def numbers(rows, blocks=4):
    import ray.data

    from raydist.runtime import connection

    connection.connect()
    return ray.data.range(rows, override_num_blocks=blocks)


def examples(batch):
    """Rows that follow from their ids."""
    x = np.sin(batch["id"][:, None] * np.arange(1, 7)).astype("float32")
    return {"x": x, "y": x[:, :1] * x[:, 1:2]}


def uneven(rows, blocks=4):
    """Without the multiples of 3, and with each multiple of 5 twice."""
    kept = numbers(rows, blocks).map_batches(lambda batch: {"id": batch["id"][batch["id"] % 3 > 0]})
    return kept.flat_map(lambda row: [row] * (1 + (row["id"] % 5 == 0)))


def uneven_ids(rows):
    return [row for row in range(rows) if row % 3 for _ in range(1 + (row % 5 == 0))]


def noisy(folder, batch):
    """Other rows each time. They are also saved, under the id of the first."""
    rows = examples(batch)
    rows["x"] += np.random.default_rng().normal(0, 0.1, rows["x"].shape).astype("float32")
    np.savez(folder / f"{batch['id'][0]:06d}-{uuid.uuid4().hex}.npz", **rows)
    return rows


def random_rows(folder, rows, blocks):
    folder.mkdir(exist_ok=True)
    return numbers(rows, blocks).map_batches(functools.partial(noisy, folder))


def saved_rows(folder):
    parts = [np.load(path) for path in sorted(folder.iterdir())]
    return {name: np.concatenate([part[name] for part in parts]) for name in "xy"}


def seeded(epoch, seed):
    """Other rows in each epoch, and another number of them."""
    return uneven(150 + 9 * epoch).map_batches(
        lambda batch: examples({"id": batch["id"] + 1000 * epoch + seed})
    )


def jitter(batch, rng):
    return {**batch, "x": batch["x"] + rng.normal(0, 0.1, batch["x"].shape)}


class Jitter:
    """Notes the process of each instance, and dies if it is told to."""

    def __init__(self, folder):
        self.folder = folder
        (folder / f"built-{os.getpid()}-{uuid.uuid4().hex}").touch()

    def __call__(self, batch, rng):
        traps.die_if(self.folder / "actor")
        return jitter(batch, rng)


def builders(folder):
    return [int(path.name.split("-")[1]) for path in folder.glob("built-*")]


def dawdle(seconds, batch, rng=None):
    time.sleep(seconds)
    return batch


def refuse_row(row, batch, rng=None):
    if row in batch["id"]:
        raise KeyError(f"no word for {row}")
    return batch


def heavy(batch):
    """Large enough to stay on the node that made it."""
    return {**batch, **examples(batch), "ballast": np.ones((len(batch["id"]), 8000), "uint8")}


def noted_jitter(folder, batch, rng):
    import ray

    traps.die_if(folder / "task")
    (folder / "nodes" / f"{ray.get_runtime_context().get_node_id()}-{uuid.uuid4().hex}").touch()
    return jitter(batch, rng)


class NotedJitter(Jitter):
    def __call__(self, batch, rng):
        traps.die_if(self.folder / "actor")
        return noted_jitter(self.folder, batch, rng)


def dying(folder, batch):
    if 900 in batch["id"]:
        traps.die_if(folder / "pipeline")
    return batch


def dying_midway(trap, ids, again, batch):
    """Dies before the last quarter of its ids. The next attempt gives the ids `again`."""
    for at, part in enumerate(np.split(np.array(ids if trap.exists() else again), 4)):
        if at == 3:
            traps.die_if(trap)
        yield {"id": part}
