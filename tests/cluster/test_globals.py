"""The caller's process is left as it was."""

import subprocess
import sys


def test_no_call_changes_the_callers_global_state(tmp_path):
    code = """if True:
    import logging, os, random, signal, sys, warnings
    import keras, numpy as np, ray.data, tensorflow as tf
    from keras.src.backend.common import global_state
    from keras.src.random import seed_generator
    from keras.src.utils import rng_utils
    from tensorflow.python.eager import context
    from tensorflow.python.framework import config
    import raydist, raydist.engine, linear as own

    def state():
        return {
            "python": random.getstate(),
            "numpy": repr(np.random.get_state()[1:]),
            "tensorflow": (context.global_seed(), context.context()._rng.getstate()),
            "keras": (rng_utils.get_random_seed(), seed_generator.global_seed_generator()),
            "names": dict(global_state.get_global_attribute("object_name_uids") or {}),
            "determinism": config.is_op_determinism_enabled(),
            "environment": {k: v for k, v in os.environ.items() if k.startswith("RAY_")},
            "logging": list(logging.getLogger().handlers),
            "order": ray.data.DataContext.get_current().execution_options.preserve_order,
            "interrupt": signal.getsignal(signal.SIGINT),
        }

    keras.utils.set_random_seed(123)
    seed_generator.global_seed_generator()
    os.chdir(sys.argv[1])
    trainer = raydist.Trainer(
        lambda: own.linear("adam"), "job", config=raydist.Config(seed=1, deterministic=True)
    )
    pipeline = raydist.Input(lambda: tf.data.Dataset.from_tensor_slices((own.X, own.Y)).shuffle(9).batch(8))
    hooks = [raydist.hooks.KerasCallbacks([keras.callbacks.TerminateOnNaN()])]
    calls = {
        "train": lambda: trainer.train(own.rows(), epochs=1, hooks=hooks),
        "input_fn": lambda: trainer.train(pipeline, epochs=3),
        "evaluate": lambda: trainer.evaluate(own.rows(), name="test"),
        "to_tf": pipeline.to_tf,
        "load_model": trainer.load_model,
        "keras": lambda: trainer.export("a.keras"),
        "saved_model": lambda: trainer.export("a"),
        "predict": lambda: trainer.predict(own.rows()),
    }
    for name, call in calls.items():
        before = state()
        call()
        changed = [key for key, value in state().items() if value != before[key]]
        if changed:
            print("CHANGED", name, changed)
    print("done")
    """
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1:] == ["done"], done.stderr[-3000:]
    assert "CHANGED" not in done.stdout, done.stdout
