"""Guessed types and changed files, where workers or `predict` read them."""

import os

import numpy as np
import pyarrow as pa
import pytest
from reading import csv_of, saved
from test_job_schema import CODES, assert_codes_reach_a_string_input, by_code, linear, rows_of


def test_codes_reach_workers_and_predictions_as_typed(make_trainer, tmp_path, warnings_logged):
    assert_codes_reach_a_string_input(make_trainer, tmp_path, warnings_logged, 2, "csv")
    saved(tmp_path, {"a.csv": csv_of(id=["007", "8", "9"], zip=CODES, x=[1, 2, 3], y=[1, 2, 3])})
    rows = rows_of(tmp_path / "a.csv", features=["zip", "x"])
    found = make_trainer(by_code).predict(rows, keep=["id", "zip"]).take_all()
    assert [row["id"] for row in found] == ["007", "8", "9"]
    assert [row["zip"] for row in found] == CODES


@pytest.mark.parametrize("kind", ["csv", "parquet", "arrays"])
def test_rows_that_were_replaced_are_read_anew(make_trainer, tmp_path, kind):
    x, y = np.arange(6.0), np.ones(6)

    def write():
        content = csv_of(x=x, y=y) if kind == "csv" else pa.table({"x": x, "y": y})
        return saved(tmp_path, {f"a.{kind}": content}) / f"a.{kind}"

    path = write()
    rows = rows_of({"x": x, "y": y} if kind == "arrays" else path)
    trainer = make_trainer(linear)
    trainer.train_and_evaluate(rows, rows, steps=1)
    model = trainer.load_model()
    for _ in range(2):
        # The file keeps its size.
        x[:], y[:] = x[::-1].copy(), y + 1
        then = path.stat().st_mtime
        os.utime(write(), (then + 1, then + 1))
        loss = model.evaluate(x, y, verbose=0)
        assert trainer.evaluate(rows)["loss"] == pytest.approx(loss, rel=1e-5)
    if kind != "csv":  # Each prediction starts an actor, and reads its input anew in any case.
        return
    predicted = [row["prediction"] for row in trainer.predict(rows).take_all()]
    np.testing.assert_allclose(np.ravel(predicted), model.predict(x, verbose=0)[:, 0], atol=1e-5)
