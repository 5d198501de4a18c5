"""A job that release 27ad809 began on a text file goes on with the rows that it read there.

Run as a script, with that release first on PYTHONPATH, this file writes the stored jobs.
"""

import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import raydist

STORED = Path(__file__).absolute().parents[2] / "fixtures" / "27ad809-text"
WORDS = ["Zürich", "NA", "NULL", "Source: here", "unknown", "1", "2"]
BATCH, STOP = 3, 2


def model_fn():
    lookup = keras.layers.StringLookup(vocabulary=WORDS, num_oov_indices=0, output_mode="one_hot")
    dense = keras.layers.Dense(3, "softmax", kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,), dtype="string"), lookup, dense])
    model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
    return model


def split(batch, rng):
    words, labels = zip(*map(str.split, batch["word y"]), strict=True)
    return {"word": list(words), "y": list(map(int, labels))}


# By job, its file, its options, and the words and class indices that the release read.
JOBS = {
    "missing": (
        "word,y\n" + "Zürich,F\nNA,M\nNULL,NA\n,F\n" * 2 + "\nSource: here,\n",
        {"defaults": {"word": "unknown", "y": "M"}},
        ["Zürich", "NA", "NULL", "unknown"] * 2 + ["Source: here"],
        [0, 1, 2, 0] * 2 + [1],
    ),
    "spaces": (
        "word y\n" + "1 0\n2 1\n2 2\n" * 3,
        {"transform": split},
        [*"122"] * 3,
        [0, 1, 2] * 3,
    ),
}


def rows_of(name, folder):
    content, options, *_ = JOBS[name]
    (folder / "rows.csv").write_bytes(content.encode("latin-1"))
    return raydist.Input(folder / "rows.csv", label="y", batch_size=BATCH, **options)


@pytest.mark.parametrize("name", JOBS)
def test_a_stored_job_keeps_its_rows(make_trainer, tmp_path, name):
    import oracle

    shutil.copytree(STORED / name, tmp_path / "job")
    # The second call starts from a checkpoint that today's code has written.
    for epochs in (1, 2):
        trainer = make_trainer(model_fn)
        trainer.train(rows_of(name, tmp_path), epochs=epochs)
    *_, words, labels = JOBS[name]
    model = model_fn()
    model.fit(tf.constant(words)[:, None], np.array(labels), BATCH, 2, verbose=0, shuffle=False)
    oracle.assert_weights(trainer.variables(), model.get_weights())


def test_a_new_job_reads_the_same_file_by_todays_rules(make_trainer, tmp_path):
    for epochs in (1, 2):
        result = make_trainer(model_fn).train(rows_of("missing", tmp_path), epochs=epochs)
    variables = make_trainer(model_fn).variables()
    kernel = next(each for each in variables.values() if each.ndim == 2)
    trained = [word for word, row in zip(WORDS, kernel, strict=True) if row.any()]
    assert (result.step, trained) == (6, ["Zürich", "unknown"])


if __name__ == "__main__":
    for job in JOBS:
        with tempfile.TemporaryDirectory() as data, raydist.Trainer(model_fn, STORED / job) as old:
            old.train(rows_of(job, Path(data)), steps=STOP)
