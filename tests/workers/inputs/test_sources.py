"""Each kind of source reaches workers with the same rows."""

import functools
import os
import time
from pathlib import Path

import models
import oracle
import pipelines
import pyarrow as pa
import pytest
from processes import eventually, is_gone
from tables import CASE, COLUMNS, arrow, parquet

import raydist
from raydist.data import order


def dataset():
    import ray.data

    from raydist.runtime import connection

    connection.connect()
    return ray.data.range(60, override_num_blocks=7).map_batches(
        lambda batch, columns=COLUMNS: {
            name: values[batch["id"]] for name, values in columns.items()
        }
    )


@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        ("parquet", 0),
        ("parquet", 2),
        ("list", 2),
        pytest.param("dataset", 2, marks=[pytest.mark.core, pytest.mark.slow]),
    ],
)
def test_each_source_matches_keras(make_trainer, tmp_path, monkeypatch, kind, workers):
    # Windows of two batches, so that an epoch takes several.
    monkeypatch.setattr(order, "WINDOW_BYTES", 28 * 24)
    monkeypatch.setattr(order, "CHUNKS_IN_WINDOW", 4)
    folder = parquet(tmp_path / "it's [here]", arrow(COLUMNS), row_group_size=7)
    source = {
        "parquet": lambda: folder,
        "list": lambda: sorted(folder.glob("part*")),
        "dataset": dataset,
    }[kind]()
    trainer = make_trainer(CASE.model_fn, workers)
    trainer.train(raydist.Input(source, label="value", batch_size=12), max_steps=models.STEPS)
    oracle.assert_weights(trainer.variables(), oracle.expected("adam").weights)


def test_rows_in_memory_reach_workers_without_ray_data(make_trainer, monkeypatch):
    monkeypatch.delattr("raydist.data.executor.scheduler.RayDataTasks")
    trainer = make_trainer(CASE.model_fn, 2)
    trainer.train(raydist.Input(COLUMNS, label="value", batch_size=12), max_steps=models.STEPS)
    oracle.assert_weights(trainer.variables(), oracle.expected("adam").weights)


def test_a_shuffled_parquet_source_has_the_order_of_the_same_arrays(make_trainer, tmp_path):
    trainers = [
        make_trainer(CASE.model_fn, 3, name="files"),
        make_trainer(CASE.model_fn, name="arrays"),
    ]
    for trainer, source in zip(
        trainers, (parquet(tmp_path / "data", arrow(COLUMNS)), COLUMNS), strict=True
    ):
        trainer.train(raydist.Input(source, label="value", batch_size=12, shuffle=True), epochs=4)
    oracle.assert_weights(trainers[0].variables(), list(trainers[1].variables().values()))
    with pytest.raises(AssertionError):
        oracle.assert_weights(trainers[0].variables(), oracle.expected("adam").weights)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_value_is_reported_with_file_column_and_row(make_trainer, tmp_path, workers):
    values = COLUMNS["x"].tolist()
    values[53][2] = None
    table = arrow(COLUMNS).set_column(0, "x", pa.array(values))
    data = raydist.Input(
        parquet(tmp_path / "data", table, row_group_size=7), label="value", batch_size=12
    )
    with pytest.raises(
        raydist.InputError, match=r"part-2.parquet, column 'x', row 13: a value is null"
    ):
        make_trainer(CASE.model_fn, workers).train(data, epochs=1)


def test_a_class_is_built_in_its_pool_alone_and_ends_with_the_trainer(make_trainer, tmp_path):
    def train(name, workers, transform):
        with make_trainer(CASE.model_fn, workers, name=name) as trainer:
            data = raydist.Input(COLUMNS, label="value", batch_size=12, transform=transform)
            trainer.train_and_evaluate(data, data, epochs=3)
        return trainer.variables()

    pooled = train("pooled", 2, functools.partial(pipelines.Jitter, tmp_path))
    oracle.assert_weights(pooled, list(train("plain", 0, pipelines.jitter).values()))
    builders = pipelines.builders(tmp_path)
    assert len(set(builders)) == len(builders) > 0 and os.getpid() not in builders
    eventually(lambda: all(map(is_gone, builders)))


def test_a_slow_transform_is_input_wait_and_its_error_names_the_rows(make_trainer, tmp_path, capfd):
    def picky(batch, rng):
        assert 48 not in batch["id"][:1], "no good"
        time.sleep(0.6)
        return {"x": batch["x"], "value": batch["value"]}

    rows = parquet(tmp_path / "data", arrow({**COLUMNS, "id": range(60)}))
    data = raydist.Input(rows, label="value", batch_size=3, transform=picky)
    trainer = make_trainer(
        CASE.model_fn, 2, recovery=raydist.Recovery(stall_secs=4, max_failures=0)
    )
    times = trainer.train(data, max_steps=12).times
    assert times["input"] > times["compute"]
    with pytest.raises(raydist.InputError, match=r"part-2.parquet, rows 8 to 10") as caught:
        trainer.train(data, epochs=1)
    assert str(caught.value).count("in picky") == 1
    assert "picky" not in "".join(capfd.readouterr())


@pytest.mark.core
def test_ray_datas_private_names_still_exist():
    """Setting an attribute that has moved would raise nothing, so each is looked up on its owner."""
    from ray.data import ActorPoolStrategy
    from test_private_names import private_attributes

    from raydist.runtime import ray_data_compat

    rows = pipelines.numbers(4).map_batches(
        pipelines.Jitter, fn_constructor_args=[None], compute=ActorPoolStrategy(size=1)
    )
    op, _ = ray_data_compat.plan_of(rows, None)
    owners = {
        "_logical_plan": rows,
        "_execution_idx": rows.context,
        "_max_num_blocks_in_streaming_gen_buffer": rows.context,
        "_ray_remote_args": op,
        "_ray_remote_args_fn": op,
        "_config": op.get_autoscaling_actor_pools()[0],
    }
    assert private_attributes(Path(ray_data_compat.__file__)) == set(owners)
    assert [name for name, owner in owners.items() if not hasattr(owner, name)] == []
    # These are set or defined by subclasses.
    assert hasattr(ray_data_compat.StreamingExecutor(rows.context), "_metadata_fetcher")
    assert hasattr(ray_data_compat.InputDataBuffer, "_get_next_inner")


def test_the_input_shows_on_the_dashboard_and_asks_for_no_resources():
    """The dashboard shows what Ray Data's stats actor holds."""
    import ray
    from ray.data._internal.cluster_autoscaler import get_or_create_autoscaling_coordinator
    from ray.data._internal.stats import get_or_create_stats_actor

    from raydist.data.executor.scheduler import RayDataTasks

    def shown():
        datasets = ray.get(get_or_create_stats_actor().get_datasets.remote())
        return {name for name in datasets if name.startswith("raydist_input")}

    tasks, before = RayDataTasks(), shown()
    assert tasks.submit(lambda: [1], [], returns=1)[0].wait(60)
    eventually(lambda: shown() - before)
    (name,) = shown() - before
    coordinator = get_or_create_autoscaling_coordinator()
    requests = coordinator.__ray_call__.remote(lambda self: list(self._ongoing_reqs))
    assert f"data-{name}" not in ray.get(requests)
