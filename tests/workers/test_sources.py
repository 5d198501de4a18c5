"""Each kind of source reaches workers with the same rows."""

import models
import oracle
import pyarrow as pa
import pytest
from tables import CASE, COLUMNS, arrow, parquet

import raydist
from raydist.data import order


def dataset():
    import ray.data

    from raydist import runtime

    runtime.connect()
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
        pytest.param("dataset", 2, marks=pytest.mark.core),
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
