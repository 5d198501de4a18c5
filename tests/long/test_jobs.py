"""The examples in jobs/, on their real data."""

import re
import runpy
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import unchanged
from examples import JOBS, needs_fashion, write_some_fashion
from processes import run
from shared_workers import scaling_of

import raydist
from raydist.checkpoint.store import Store
from raydist.fitting.routing import sizes
from raydist.hooks.status import FILE
from raydist.runtime import connection

TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize(
    ("workers", "eager"),
    [*(pytest.param(0, eager, marks=pytest.mark.local) for eager in (False, True)), (2, False)],
)
def test_the_threshold_equals_numpys(make_trainer, workers, eager):
    module = runpy.run_path(str(JOBS / "anomaly_threshold.py"))
    rows, is_normal = module["load"](None)

    def make(model_fn, phase, **options):
        return make_trainer(
            model_fn, workers, name=phase, config=raydist.Config(eager=eager), **options
        )

    # Its last batch has one row.
    trainer = module["fit"](make, rows[is_normal], k=2, epochs=1)
    kernel, bias, out_kernel, out_bias, moments = trainer.variables().values()
    x = rows[is_normal].astype(float)
    errors = np.square(np.tanh(x @ kernel + bias) @ out_kernel + out_bias - x).mean(axis=1)
    assert moments[0] == 357
    assert module["threshold"](moments, 2) == pytest.approx(
        errors.mean() + 2 * errors.std(), rel=1e-6
    )


def test_anomalies_are_flagged(job):
    anomalies, normal = map(float, re.findall(r"([\d.]+)%", job("anomaly_threshold.py")))
    assert anomalies > 50
    assert normal < 5


def test_the_gan_learns_how_pixels_vary(job):
    mean, spread = map(float, re.findall(r"off by ([\d.]+)", job("gan.py")))
    # Untrained, they are 0.3 and 0.15.
    assert mean < 0.08
    assert spread < 0.06


def test_wide_and_deep_exports_a_model_that_takes_raw_rows(job, tmp_path):
    assert float(re.search(r"([\d.]+)%", job("wide_deep.py"))[1]) > 95
    loaded = tf.saved_model.load(tmp_path / "export")
    rows = {
        "island": ["Torgersen", "Dream", "an unknown island"],
        "sex": ["male", "female", "male"],
        "bill_length_mm": [39.0, 48.0, 50.0],
        "bill_depth_mm": [19.0, 18.0, 15.0],
        "flipper_length_mm": [185.0, 193.0, 225.0],
        "body_mass_g": [3800.0, 3500.0, 5500.0],
    }
    scores = loaded.signatures["serving_default"](
        **{name: tf.constant(each) for name, each in rows.items()}
    )
    assert list(np.argmax(scores["prediction"], axis=1)) == [0, 1, 2]


@pytest.mark.timeout(300)
def test_tune_stops_a_trial_and_frees_its_workers(tmp_path):
    """The cluster holds one trial at a time, so each starts only if the last one's workers are gone."""
    flags = ["--rates", "0.3", "0.00001", "0.4", "--epochs", "4", "--model-dir", tmp_path]
    found = re.findall(
        r"rate (\S+): ([\d.]+)% after epoch (\d)",
        run([sys.executable, JOBS / "tune.py", *flags], tmp_path).stdout,
    )
    by_rate = {float(rate): (float(accuracy), int(epoch)) for rate, accuracy, epoch in found}
    assert len(by_rate) == 3
    assert by_rate[0.3] > (80, 0)
    assert (by_rate[0.3][1], by_rate[0.00001][1]) == (4, 1)
    stores = [Store(str(each.parent), raydist.Checkpoints()) for each in tmp_path.glob(f"*/{FILE}")]
    saved = sorted(each.newest().record.epoch for each in stores)
    assert saved == sorted(epoch for _, epoch in by_rate.values())


@pytest.mark.hub
@pytest.mark.timeout(600)
@needs_fashion
def test_finetuning_beats_training_the_head_alone(job):
    head, whole = map(float, re.findall(r"accuracy ([\d.]+)%", job("finetune.py")))
    print(f"head: {head}%, all: {whole}%")
    assert 50 < head < whole


def pretrained_classifier(hub, rng):
    model = hub.models.ImageClassifier.from_preset("hf://timm/resnet18.a1_in1k", num_classes=2)
    model.preprocessor.image_size, model.backbone.trainable = (32, 32), False
    return model, rng.uniform(0, 255, (8, 40, 40, 3))


def text_classifier_with_lora(hub, rng):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    preprocessor = hub.models.BertTextClassifierPreprocessor(hub.models.BertTokenizer(words), 8)
    backbone = hub.models.BertBackbone(len(words), 2, 2, 16, 32, max_sequence_length=8)
    backbone.enable_lora(2)
    model = hub.models.BertTextClassifier(backbone, 2, preprocessor)
    return model, [" ".join(rng.choice(words[5:], 2 + n % 3)) for n in range(8)]


@pytest.mark.hub
@pytest.mark.timeout(600)
@pytest.mark.parametrize("make", [pretrained_classifier, text_classifier_with_lora])
def test_a_task_of_kerashub_ends_as_in_keras(make_trainer, make):
    import keras_hub

    def program(fit):
        model, x = make(keras_hub, np.random.default_rng(0))
        model.compile(keras.optimizers.SGD(0.01), model.loss)
        own = type(model).fit if fit is keras.Model.fit else fit
        return model, own(model, x, np.arange(8) % 2, batch_size=5, epochs=2, verbose=0)

    unchanged.compare(program, 2)


def pretrained_text_classifier_with_lora(hub, rng):
    model = hub.models.TextClassifier.from_preset(f"hf://{TEXT_MODEL}", num_classes=2)
    model.preprocessor.sequence_length = 16
    model.backbone.enable_lora(2)
    words = ["a", "good", "bad", "film", "plot", "unbelievably"]
    return model, [" ".join(rng.choice(words, 2 + n % 3)) for n in range(8)]


@pytest.mark.hub
@pytest.mark.timeout(600)
@pytest.mark.parametrize("make", [pretrained_classifier, pretrained_text_classifier_with_lora])
def test_a_script_of_kerashub_needs_no_change(make_trainer, make, monkeypatch, caplog):
    import keras_hub

    def program():
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(3)
        model, x = make(keras_hub, np.random.default_rng(0))
        model.compile(keras.optimizers.SGD(0.01), model.loss, metrics=["accuracy"])
        y = np.arange(8) % 2
        options = {"batch_size": 5, "verbose": 0}
        history = model.fit(x, y, epochs=2, validation_data=(x, y), **options)
        results = model.evaluate(x, y, **options), model.predict(x, **options)
        return unchanged.outcome_of(model, history, results)

    expected = program()
    monkeypatch.setattr(sizes, "SMALL_WORK", 0)
    with raydist.distribute(scaling_of(2)):
        unchanged.assert_same(program(), expected)
    assert {f"{name} runs on workers" for name in ("fit", "evaluate", "predict")} <= set(
        caplog.messages
    )


@needs_fashion
def test_streamed_images_are_learnt(job, tmp_path, monkeypatch):
    connection.connect()  # So that Ray's tasks run in another folder than the job.
    monkeypatch.chdir(tmp_path)
    some = write_some_fashion(tmp_path / "fashion", 15_000, 2000)
    said = job("stream_images.py", "--data", "images", "--epochs", "1", FASHION=some)
    assert float(re.search(r"([\d.]+)%", said)[1]) >= 75


def test_the_recommender_learns_tastes(job):
    assert float(re.search(r"AUC: ([\d.]+)", job("recommender.py"))[1]) > 0.9
