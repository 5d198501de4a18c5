"""Data that is stored sorted by label must train as well as data that was shuffled beforehand."""

import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import raydist
from raydist.data import order

sys.path.append(str(Path(__file__).parents[3] / "benchmarks"))
import fashion
import work

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not fashion.DEBIAN.exists(), reason="needs Debian's dataset-fashion-mnist"),
]


def model_fn():
    # At a constant rate, the last few batches alone move the accuracy by a point.
    rate = keras.optimizers.schedules.CosineDecay(2e-3, 2 * 469)
    return work.compile_model(keras, work.build(keras, "mlp"), keras.optimizers.Adam(rate))


def accuracy(folder, rows, files):
    images, labels = fashion.load(fashion.DEBIAN)
    data = fashion.write_parquet(images[rows(labels)], labels[rows(labels)], folder / "data", files)
    test = dict(zip(["image", "label"], fashion.load(fashion.DEBIAN, "t10k"), strict=True))
    trainer = raydist.Trainer(model_fn, folder / "job")
    trainer.train(raydist.Input(data, label="label", batch_size=128, shuffle=True), epochs=2)
    return trainer.evaluate(raydist.Input(test, label="label", batch_size=1000))["accuracy"]


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory):
    return accuracy(
        tmp_path_factory.mktemp("shuffled"),
        lambda labels: np.random.default_rng(0).permutation(len(labels)),
        1,
    )


@pytest.mark.parametrize(("files", "windows"), [(10, 1), (1, 5), (10, 5)])
def test_sorted_fashion_mnist(tmp_path, monkeypatch, shuffled, files, windows):
    monkeypatch.setattr(order, "WINDOW_ROWS", 60_000 // windows)
    found = accuracy(tmp_path, lambda labels: np.argsort(labels, kind="stable"), files)
    print(f"{files} files, {windows} windows: {found:.4f} against {shuffled:.4f}")
    assert found > 0.8
    assert found == pytest.approx(shuffled, abs=0.01)
