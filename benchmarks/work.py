"""The work that every contender does, and how each reports its times."""

import argparse
import json
import time
from dataclasses import dataclass
from pathlib import Path

WORKERS = 2
BATCH = 128
SEED = 0


@dataclass(frozen=True)
class Plan:
    """Steps before the clock starts, steps timed, and the peers' `steps_per_execution`."""

    warm: int
    timed: int
    per_execution: int


PLANS = {"mlp": Plan(200, 1400, 50), "wide": Plan(10, 70, 10), "cnn": Plan(20, 200, 20)}


def build(keras, name):
    """The same layers for Keras 3 and for tf-keras."""
    layers = keras.layers
    if name == "cnn":
        body = [layers.Reshape((28, 28, 1))]
        for filters in (32, 64):
            body += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
        body += [layers.Flatten(), layers.Dense(128, activation="relu")]
    else:
        widths = (256, 128) if name == "mlp" else (2048, 2048)
        body = [layers.Dense(width, activation="relu") for width in widths]
    return keras.Sequential(
        [keras.Input((784,)), layers.Rescaling(1 / 255), *body, layers.Dense(10)]
    )


def compile_model(keras, model, optimizer, **options):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"], **options)
    return model


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=PLANS)
    parser.add_argument("data")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--rank", type=int)
    parser.add_argument("--ports", type=int, nargs="*")
    return parser.parse_args()


class Clock:
    """Notes the wall time at which each call of the compiled loop ends."""

    def __init__(self, plan):
        self._plan = plan
        self._marks = {}

    def mark(self, step):
        self._marks[step] = time.time()

    def write(self, scratch, loss):
        plan, marks = self._plan, self._marks
        step_secs = (marks[plan.warm + plan.timed] - marks[plan.warm]) / plan.timed
        # A contender whose first call takes many steps is credited with all but one of them.
        first = min(marks)
        figures = {
            "rows_per_sec": BATCH / step_secs,
            "first_step_at": marks[first] - (first - 1) * step_secs,
            "loss": float(loss),
        }
        (scratch / "figures.json").write_text(json.dumps(figures))
