"""`fit` through real kills and a Ctrl-C."""

import functools
import os
import signal

import keras
import pytest
import unchanged
from faults import Faults
from fit_parts import X, Y, network
from shared_workers import scaling_of

import raydist
from raydist.driver import idle


def kill(context):
    os.kill(context.workers[-1].pid, signal.SIGKILL)


@pytest.mark.timeout(300)
def test_programs_end_as_in_keras_through_a_kill_and_ctrl_c_leaves_the_weights(leaves_nothing):
    """Each program's callbacks or data would show a call that came twice, or a batch that was lost."""
    fit, pids = functools.partial(raydist.fit, scaling=scaling_of(2)), []
    note = raydist.hooks.Every(lambda context: pids.append(context.workers[0].pid))
    for name in ("imbalanced_classes", "endless_generator"):
        faults = Faults({2: kill})
        ours = unchanged.outcome(name, functools.partial(fit, hooks=[note, faults]))
        unchanged.assert_same(ours, unchanged.in_keras(name))
    # Each call has begun on the workers that the last one ended with.
    assert len(set(pids)) == 3

    def program(fit):
        """The worker is lost just before EarlyStopping reads the best weights."""
        model, stop = network(), keras.callbacks.EarlyStopping("loss", restore_best_weights=True)

        def strike(epoch, logs):
            if epoch == 1 and fit is not keras.Model.fit:
                os.kill(pids[-1], signal.SIGKILL)

        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=strike), stop]
        return model, fit(model, X, Y, 12, 2, 0, callbacks), [stop.best_epoch, stop.wait]

    assert unchanged.compare(program, 2, hooks=[note])["observed"] == [1, 0]

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    model = network()
    reference = keras.models.clone_model(model)
    reference.set_weights(model.get_weights())
    reference.compile("adam", "mse")
    reference.fit(X[:15], Y[:15], 5, shuffle=False, verbose=0)
    interrupt = Faults({3: lambda _: os.kill(os.getpid(), signal.SIGINT)})
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(model, X, Y, 5, shuffle=False, verbose=0, hooks=[interrupt])
    finally:
        signal.signal(signal.SIGINT, before)
        idle.close()
    unchanged.assert_same(model.get_weights(), reference.get_weights())
    assert int(model.optimizer.iterations) == 3
