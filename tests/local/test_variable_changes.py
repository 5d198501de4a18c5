"""A job's variables may not change their meaning as it goes on."""

import models
import pytest
from models import with_words

import raydist
from raydist.hooks import Every

WORDS = raydist.Input({"word": ["a", "b"], "y": [0.0, 1.0]}, label="y", batch_size=2)


def test_a_changed_vocabulary_is_refused(make_trainer):
    make_trainer(lambda: with_words(["a", "b"])).train(WORDS, steps=1)
    changed = make_trainer(lambda: with_words(["b", "a"]))
    for call in (
        lambda: changed.train(WORDS, steps=1),
        lambda: changed.evaluate(WORDS),
        changed.load_model,
    ):
        with pytest.raises(raydist.CheckpointError, match="vocabulary of 'string_lookup'"):
            call()


def test_changing_trainable_points_to_warm_start(make_trainer):
    def freezing():
        model = models.regressor()
        return raydist.ModelSpec(
            model, hooks=[Every(lambda _: setattr(model.layers[0], "trainable", False))]
        )

    data = models.Case(None).input()
    with pytest.raises(
        raydist.ModelError, match=r"`trainable` has changed.*dense/kernel.*warm_start"
    ):
        make_trainer(freezing).train(data, steps=2)
    make_trainer(models.regressor).train(data, steps=1)
    with pytest.raises(raydist.ModelError, match="warm_start"):
        make_trainer(lambda: models.regressor(hidden=lambda: models.frozen()[:1])).train(
            data, steps=1
        )
