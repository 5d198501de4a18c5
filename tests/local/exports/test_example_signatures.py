"""Exports take serialized `tf.Example`s, as the clients of an Estimator send them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from linear import X, linear, rows
from test_exports import echo, people, people_rows

import raydist


def example(**features):
    message = tf.train.Example()
    for name, values in features.items():
        feature = message.features.feature[name]
        for value in values:
            kind = {int: feature.int64_list, float: feature.float_list, bytes: feature.bytes_list}
            kind[type(value)].value.append(value)
    return message.SerializeToString()


def exported(make_trainer, folder, model_fn, data, **options):
    trainer = make_trainer(model_fn)
    trainer.train(data, steps=1)
    trainer.export(folder / "saved", **options)
    return tf.saved_model.load(folder / "saved"), trainer


def test_examples_get_the_predictions_of_the_default_signature(make_trainer, tmp_path):
    saved, _ = exported(make_trainer, tmp_path, people, people_rows())
    sent = tf.constant(
        [
            example(age=[7], town=[b"Oslo"], unused=[1.5]),
            example(age=[0.5], town=[]),
            example(),
            example(age=[np.nan], town=[b""]),
            # TensorFlow Serving sends a request's context in this way.
            example(age=[1], town=[b"Rom"]) + example(age=[9]),
        ]
    )
    wanted = saved.signatures["serving_default"](
        age=tf.constant([7, 0.5, 2, 2, 9]), town=tf.constant(["Oslo", *["Köln"] * 3, "Rom"])
    )["prediction"]
    predict = saved.signatures["predict"]
    np.testing.assert_array_equal(predict(examples=sent)["prediction"], wanted)
    np.testing.assert_array_equal(saved.signatures["regression"](inputs=sent)["outputs"], wanted)
    assert predict(examples=sent[:0])["prediction"].shape == (0, 1)
    assert set(saved.signatures) == {"serving_default", "serve", "predict", "regression"}
    sequence = tf.train.SequenceExample()
    sequence.feature_lists.feature_list["age"].feature.add()
    for bad, problem in {
        example(age=[b"7"]): "age must be a float_list or an int64_list",
        example(town=[7]): "town must be a bytes_list",
        example(age=[1, 2]): "age takes 1 value",
        example(age=[np.inf]): "'age' must be finite",
        sequence.SerializeToString(): "not SequenceExamples",
        b"\x0a\x7f": "parse|Failed",
    }.items():
        with pytest.raises(tf.errors.OpError, match=problem):
            predict(examples=tf.constant([bad]))


@pytest.mark.slow
def test_features_are_typed_filled_and_padded_as_in_training(make_trainer, tmp_path):
    columns = {
        "id": np.array([1, 2]),
        "small": np.uint8([1, 2]),
        "flag": np.array([True, False]),
        "an_image": np.zeros((2, 2, 2), "float32"),
        "fixed": [[1.0], [1.0, 2.0]],
        "open": [[1.0], None],
        "words": [["a"], ["a", "b"]],
        "ragged": [[1], [1, 2]],
    }
    declared = echo(
        id={"shape": (), "dtype": "int64"},
        small={"shape": (), "dtype": "uint8"},
        flag={"shape": (), "dtype": "bool"},
        an_image={"shape": (2, 2)},
        fixed={"shape": (3,)},
        open={"shape": (None,)},
        words={"shape": (None,), "dtype": "string"},
        ragged={"shape": (None,), "dtype": "int64", "ragged": True},
    )

    def model_fn():
        def predict_step(batch):
            given = dict(batch.inputs)
            return given | {"ragged": given["ragged"].row_lengths()}

        spec = declared()
        return raydist.ModelSpec(spec.model, train_step=spec.train_step, predict_step=predict_step)

    options = {"pad": {"fixed": -1, "open": -2}, "defaults": {"open": [8, 9], "id": 5}}
    data = raydist.Input(columns, batch_size=2, **options)
    saved, _ = exported(make_trainer, tmp_path, model_fn, data)
    needed = {"small": [3.0], "flag": [1], "an_image": [1, 2, 3, 4]}
    sent = [
        example(**needed, id=[2**60 + 1], fixed=[4, 5], open=[], words=[b"x"], ragged=[3, 0]),
        example(**needed),
    ]
    predict = saved.signatures["predict"]
    assert {name: x.numpy().tolist() for name, x in predict(tf.constant(sent)).items()} == {
        "id": [2**60 + 1, 5],
        "small": [3, 3],
        "flag": [True, True],
        "an_image": [[[1, 2], [3, 4]]] * 2,
        "fixed": [[4, 5, -1], [-1, -1, -1]],
        "open": [[-2, -2], [8, 9]],
        "words": [[b"x"], [b""]],
        "ragged": [2, 0],
    }
    for change, problem in (
        ({"small": [256]}, "small has a value that is no uint8"),
        ({"id": [0.5]}, "id has a value that is no int64"),
        ({"an_image": []}, "an_image takes 4 values"),
        ({"fixed": [1, 2, 3, 4]}, "lists of at most 3"),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match=problem):
            predict(tf.constant([example(**needed | change)]))


@pytest.mark.slow
def test_columns_of_one_type_keep_their_own_values_defaults_and_names(make_trainer, tmp_path):
    columns = {"c": X[:, 0], "a": X[:, 1], "b": X[:, 2], "y": X[:, 0]}
    options = {"features": ["b", "c", "a"], "defaults": {"a": 7, "b": -3.5}}
    data = raydist.Input(columns, label="y", batch_size=8, **options)
    saved, trainer = exported(make_trainer, tmp_path, lambda: linear("sgd"), data)
    predict = saved.signatures["predict"]
    found = predict(tf.constant([example(c=[1], a=[2.0]), example(b=[4], c=[5.0])]))
    wanted = trainer.load_model()(np.float32([[-3.5, 1, 2], [4, 5, 7]]))
    np.testing.assert_allclose(found["prediction"], wanted, atol=1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match="feature c takes 1 value"):
        predict(tf.constant([example(c=[1]), example(a=[1], b=[1])]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("units", "loss"),
    [
        (3, lambda: keras.losses.SparseCategoricalCrossentropy(from_logits=True)),
        (1, lambda: "binary_crossentropy"),
    ],
)
def test_a_classifier_names_its_classes_in_a_session(make_trainer, tmp_path, units, loss):
    """TensorFlow Serving runs a signature's tensors in a session too."""

    def model_fn():
        head = keras.layers.Dense(units, "sigmoid" if units == 1 else None)
        model = keras.Sequential([keras.Input((3,)), head])
        model.compile("sgd", loss())
        return model

    names = ["cat", "dog", "emu"][: max(units, 2)]
    data = raydist.Input({"a b": X[:6], "y": (names * 3)[:6]}, label="y", batch_size=6)
    _, trainer = exported(make_trainer, tmp_path, model_fn, data)
    output = trainer.load_model()(X[:2]).numpy()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        graph = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path / "saved"))
        signature = graph.signature_def["classification"]
        found = session.run(
            {name: each.name for name, each in signature.outputs.items()},
            {signature.inputs["inputs"].name: [example(**{"a b": x.tolist()}) for x in X[:2]]},
        )
    assert found["classes"].tolist() == [[name.encode() for name in names]] * 2
    wanted = np.hstack([1 - output, output]) if units == 1 else tf.nn.softmax(output)
    np.testing.assert_allclose(found["scores"], wanted, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("is_dict", [True, False])
def test_an_input_fn_has_the_signature_if_its_features_have_names(
    make_trainer, tmp_path, warnings_logged, is_dict
):
    def model_fn():
        x = keras.Input((3,), name="x")
        ids = keras.Input((None,), dtype="int32", name="ids")
        found = keras.ops.sum(keras.layers.Embedding(9, 1)(ids), axis=1)
        given = {"x": x, "ids": ids} if is_dict else (x, ids)
        model = keras.Model(given, keras.layers.Dense(1)(x) + found)
        model.compile("sgd", "mse")
        return model

    def row(length):
        features = {"x": X[0], "ids": tf.range(length)}
        return features if is_dict else tuple(features.values()), [1.0]

    def input_fn():
        return tf.data.Dataset.range(1, 5, output_type=tf.int32).map(row).padded_batch(4)

    saved, _ = exported(make_trainer, tmp_path, model_fn, raydist.Input(input_fn))
    assert ("predict" in saved.signatures, warnings_logged()) == (is_dict, [])
    if is_dict:
        sent = [example(x=X[0].tolist(), ids=[4]), example(x=X[1].tolist(), ids=[5, 6])]
        wanted = saved.signatures["serving_default"](
            x=tf.constant(X[:2]), ids=tf.constant([[4, 0], [5, 6]])
        )
        found = saved.signatures["predict"](examples=tf.constant(sent))
        np.testing.assert_array_equal(found["prediction"], wanted["prediction"])


@pytest.mark.slow
def test_a_users_name_wins_and_the_default_signature_converts_to_lite(make_trainer, tmp_path):
    saved, trainer = exported(
        make_trainer, tmp_path, lambda: linear("sgd"), rows(), signatures="predict"
    )
    for name in ("predict", "serving_default"):
        assert list(saved.signatures[name].structured_input_signature[1]) == ["x"]
    converter = tf.lite.TFLiteConverter.from_saved_model(
        str(tmp_path / "saved"), signature_keys=["serving_default"]
    )
    lite = tf.lite.Interpreter(model_content=converter.convert()).get_signature_runner()
    np.testing.assert_allclose(lite(x=X)["prediction"], trainer.load_model()(X), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("use", [lambda x: x.shape[0] * 1, lambda x: x.shape[0]])
def test_a_model_that_needs_its_batch_size_is_told_the_fix(make_trainer, tmp_path, use):
    class Sized(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(1)

        def call(self, x):
            return self.dense(tf.reshape(x, [use(x), 3]))

    def model_fn():
        model = Sized()
        model.compile("sgd", "mse")
        return model

    with pytest.raises(Exception, match=r"write keras.ops.shape\(x\)\[0\]"):
        exported(make_trainer, tmp_path, model_fn, rows())
    assert raydist.Job(tmp_path / "job").checkpoints
