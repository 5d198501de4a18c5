"""A sharded optimizer gives Keras's answer, from a share of the state on each worker."""

import keras
import models
import numpy as np
import oracle
import pytest
import sharding
import tensorflow as tf
from shared_workers import scaling_of

import raydist

SHARDED = raydist.Config(shard_optimizer=True)


@pytest.mark.parametrize(
    ("name", "workers", "devices"),
    [
        pytest.param("adamw_global_clipnorm_ema", 3, 1, marks=pytest.mark.core),
        ("lamb_clipnorm_ema", 3, 1),
        ("own_elementwise", 2, 1),
        ("own_norm", 2, 1),
        ("sgd", 2, 1),
        ("loss_scale_accumulation", 2, 2),
        ("the_others", 2, 1),
    ],
)
def test_each_optimizer_matches_keras(make_trainer, warnings_logged, name, workers, devices):
    oracle.assert_matches_keras(
        make_trainer, f"sharded_{name}", workers, devices, shard_optimizer=True
    )
    assert warnings_logged() == []


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        ("sparse_uneven", 3),
        ("worker_without_rows", 3),
        ("layers_momentum_uneven", 2),
        ("sparse_momentum_short", 2),
        ("accumulate_global_clipnorm", 2),
        ("subclassed_adamw_clipnorm_ema", 2),
    ],
)
def test_each_kind_of_gradient_and_weight_matches_keras(make_trainer, name, workers):
    """The other cases of the grid differ only in what comes before the update."""
    oracle.assert_matches_keras(make_trainer, name, workers, shard_optimizer=True)


def train_counting_bytes(make_trainer, name, workers, steps):
    """Returns the Trainer, and what all workers sent in each step after the first."""
    case, sent = models.CASES[name], []

    def note(_):
        sent.append(sum(sharding.on_workers(trainer, lambda built: built.replicas.comm.ring.sent)))

    trainer = make_trainer(case.model_fn, workers)
    trainer.train(case.input(), max_steps=steps, hooks=[raydist.hooks.Every(note, every_steps=1)])
    return trainer, np.diff(sent)


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        pytest.param("Dense", 53, marks=[pytest.mark.core, pytest.mark.slow]),
        ("Paired", 106),
        ("TwiceOnTheChief", None),
    ],
)
def test_a_large_layer_sends_its_rows_if_they_take_fewer_bytes(make_trainer, kind, rows):
    trainer, sent = train_counting_bytes(make_trainer, name := f"matrix_{kind}", 3, steps=4)
    oracle.assert_weights(trainer.variables(), oracle.expected(name, 4).weights)
    _, long_batch, short_batch = sent
    saved = 1300 * 1301 - rows * (1300 + 1301) if rows else 0
    assert long_batch - short_batch == pytest.approx(2 * 4 * saved, abs=1000)


@pytest.mark.parametrize("workers", [2, 4])
def test_layers_that_send_rows_on_one_node_match_keras(make_trainer, workers):
    """Four workers take two levels of rings. In the third step all but one have no rows."""
    trainer, sent = train_counting_bytes(make_trainer, "matrices", workers, steps=6)
    oracle.assert_weights(trainer.variables(), oracle.expected("matrices", 6).weights)
    *_, with_rows, with_gradients = sent
    assert with_rows < 0.6 * with_gradients


def test_a_job_whose_layer_sends_rows_resumes_bit_for_bit(make_trainer):
    case = models.CASES["matrix_Dense"]
    for name, steps in (("whole", 4), ("broken", 1), ("broken", 4)):
        with make_trainer(case.model_fn, 3, name=name) as trainer:
            trainer.train(case.input(), max_steps=steps)
    whole = make_trainer(case.model_fn, name="whole")
    oracle.assert_same_bits(trainer.variables(), whole.variables())


def test_unsharded_gradients_in_several_buckets_match_keras(make_trainer):
    oracle.assert_matches_keras(make_trainer, "matrix_Dense", 3, steps=4, shard_optimizer=False)


def wide(optimizer=keras.optimizers.Adam):
    return models.regressor(optimizer, hidden=lambda: [keras.layers.Dense(800) for _ in range(2)])


def with_a_plain_table():
    model = keras.Sequential(
        [keras.Input((6,)), keras.layers.Embedding(800, 800), keras.layers.Flatten()]
    )
    model.add(keras.layers.Dense(1))
    model.compile("adam", "mse")
    return model


def positive_rows():
    return raydist.Input(
        {"x": np.ones((12, 6), "float32"), "y": np.ones(12)}, label="y", batch_size=12
    )


@pytest.mark.parametrize(
    ("model_fn", "config", "share"),
    [
        pytest.param(wide, {}, 1 / 2, id="large"),
        pytest.param(wide, {"shard_optimizer": False}, 1, id="off"),
        pytest.param(models.CASES["adam"].model_fn, {}, 1, id="small"),
        pytest.param(wide, {"gradient_dtype": "bfloat16"}, 1, id="more bytes"),
        pytest.param(with_a_plain_table, {}, 1, id="sparse"),
        pytest.param(
            lambda: wide(lambda: sharding.Centring(momentum=0.9, use_ema=True)),
            {},
            1,
            id="entangled",
        ),
    ],
)
def test_by_default_it_is_on_where_it_is_exact_and_pays(make_trainer, model_fn, config, share):
    trainer = make_trainer(model_fn, 2, config=raydist.Config(**config))
    trainer.train(positive_rows(), steps=1)
    for held in sharding.bytes_held(trainer):
        assert held["optimizer"] == pytest.approx(2 * held["model"] * share, rel=0.01, abs=20)


@pytest.mark.parametrize(
    ("optimizer", "cause"),
    [(sharding.Centring, "Centring overrides 'apply'"), (sharding.Counting, "writes to 'total'")],
)
def test_an_optimizer_that_needs_all_variables_is_refused(make_trainer, optimizer, cause):
    trainer = make_trainer(lambda: models.regressor(optimizer), 2, config=SHARDED)
    with pytest.raises(raydist.ConfigError, match=f"shard_optimizer can't be honoured.*{cause}"):
        trainer.train(models.Case(None).input(), steps=1)


class Shrinking(raydist.Hook):
    """On every worker, it writes to each weight in place."""

    every_steps = 1

    def __init__(self, model):
        self.model = model

    def after_run(self, context):
        assert all(each.ndim == len(each.shape) for each in self.model.optimizer.variables)
        for weight in self.model.weights:
            weight.value.assign_sub(0.1 * weight.value)


def test_workers_that_share_the_weights_memory_never_write_to_it(make_trainer):
    def model_fn():
        hidden = [keras.layers.Dense(512) for _ in range(2)]
        model = models.regressor(lambda: models.sgd(momentum=0.9), hidden=lambda: hidden)
        return raydist.ModelSpec(model, hooks=[Shrinking(model)])

    trainers = [make_trainer(model_fn, n, name=str(n), config=SHARDED) for n in (0, 2)]
    for trainer in trainers:
        trainer.train(models.Case(None).input(), steps=2)
    oracle.assert_weights(trainers[1].variables(), list(trainers[0].variables().values()))


def two_players():
    """Two optimizers, one of which is built late and also has a plain variable, in a user's step."""
    model, scale = models.regressor(), tf.Variable(np.ones(6, "float32"))
    first, second = keras.optimizers.Adam(0.01, use_ema=True), keras.optimizers.RMSprop(0.01)

    def train_step(batch):
        for optimizer, weights in ((first, [*model.weights[:2], scale]), (second, model.weights)):
            with tf.GradientTape() as tape:
                errors = model(batch.inputs * scale) - batch.labels
                loss = tf.reduce_sum(errors**2) / batch.global_size
            raydist.apply_gradients(optimizer, tape.gradient(loss, weights), weights)
        return loss

    state = {"scale": scale}
    return raydist.ModelSpec(model, optimizer=[first, second], train_step=train_step, state=state)


def test_a_users_step_with_two_optimizers_moves_between_layouts(make_trainer):
    data, alone = models.Case(None).input(), make_trainer(two_players, name="alone")
    alone.train(data, max_steps=9)
    for steps, workers, is_sharded in ((3, 3, True), (6, 0, False), (9, 2, True)):
        config = raydist.Config(shard_optimizer=is_sharded)
        (trainer := make_trainer(two_players, workers, config=config)).train(data, max_steps=steps)
    oracle.assert_weights(trainer.variables(), list(alone.variables().values()))


@pytest.mark.parametrize("workers", [2, 1])
def test_fit_and_its_callbacks_see_whole_slots(make_trainer, workers):
    """The second call starts from the first one's slots."""

    def train(fit):
        model, norms = oracle.build(sharding.recommender), []

        def halve(*_):
            for slot in model.optimizer.variables[2:]:
                norms.append(np.linalg.norm(slot))
                slot.assign(slot * 0.5)

        x, y, _ = oracle.arrays(sharding.SMALL, model)
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=halve)]
        for epochs in (2, 1):
            fit(model, x, y, epochs=epochs, shuffle=False, verbose=0, callbacks=callbacks)
        return [norms, *model.get_weights(), *map(np.asarray, model.optimizer.variables)]

    ours = train(lambda *a, **k: raydist.fit(*a, scaling=scaling_of(workers), config=SHARDED, **k))
    oracle.assert_weights(ours, train(keras.Model.fit))


def test_slots_that_copy_the_weights_follow_a_warm_start_and_the_chief(make_trainer, tmp_path):
    def model_fn():
        model = sharding.network(lambda: keras.optimizers.ScheduleFreeAdamW(0.01))
        model.weights[0].assign(np.random.default_rng().normal(size=model.weights[0].shape))
        model.compile(keras.optimizers.ScheduleFreeAdamW(0.0), "mse")
        return model

    data = models.Case(None).input()
    trainer = make_trainer(model_fn, 2, config=SHARDED, name="fresh")
    trainer.train(data, steps=1)
    first = trainer.variables()
    trainer.train(data, steps=2)
    oracle.assert_weights(trainer.variables(), list(first.values()))
    warm = make_trainer(model_fn, 2, config=SHARDED, warm_start=tmp_path / "fresh")
    warm.train(data, steps=2)
    oracle.assert_weights(warm.variables(), list(first.values()))


def test_a_step_that_reads_a_slot_is_told_why_it_cannot(make_trainer):
    def model_fn():
        model = models.CASES["adam"].model_fn()

        def loss_fn(batch):
            return (model(batch.inputs) - batch.labels) ** 2 + tf.norm(model.optimizer.variables[2])

        return raydist.ModelSpec(model, loss_fn=loss_fn)

    with pytest.raises(raydist.ModelError, match=r"spread over the workers.*shard_optimizer=False"):
        make_trainer(model_fn, 2, config=SHARDED).train(models.Case(None).input(), steps=1)
