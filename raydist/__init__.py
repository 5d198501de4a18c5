"""Trains Keras 3 models on Ray, with the same answer on any number of workers.

The names in `__all__` here, in `hooks` and in `layers` are the public API. The rest may change.
"""

from raydist import hooks, layers
from raydist.config import Checkpoints, Config, Recovery, WarmStart
from raydist.data.csv import Csv
from raydist.driver.progress import Result
from raydist.errors import (
    CheckpointError,
    ClusterError,
    ConfigError,
    InputError,
    ModelError,
    NonFiniteError,
    RaydistError,
    WorkerError,
)
from raydist.fitting.adapt import adapt
from raydist.fitting.evaluate import evaluate
from raydist.fitting.explain import explain
from raydist.fitting.fit import fit
from raydist.fitting.function import function
from raydist.fitting.predict import predict
from raydist.fitting.routing.distribute import distribute
from raydist.hooks import Hook
from raydist.input import Input
from raydist.job import Job
from raydist.runtime import accelerators as _accelerators
from raydist.spec import ModelSpec, Scaffold
from raydist.steps import apply_gradients, gather
from raydist.trainer import Trainer

__version__ = "0.2.0"

# This can't wait for `fit`, since a script makes its model before it calls that.
_accelerators.share_gpus()

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "ClusterError",
    "Config",
    "ConfigError",
    "Csv",
    "Hook",
    "Input",
    "InputError",
    "Job",
    "ModelError",
    "ModelSpec",
    "NonFiniteError",
    "RaydistError",
    "Recovery",
    "Result",
    "Scaffold",
    "Trainer",
    "WarmStart",
    "WorkerError",
    "adapt",
    "apply_gradients",
    "distribute",
    "evaluate",
    "explain",
    "fit",
    "function",
    "gather",
    "hooks",
    "layers",
    "predict",
]
