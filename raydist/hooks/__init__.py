"""Code that is called between runs of steps."""

from raydist.hooks.base import Context, EvaluationHook, Hook, SaveListener
from raydist.hooks.callbacks import KerasCallbacks
from raydist.hooks.exporters import ExportBest, ExportFinal, ExportLatest
from raydist.hooks.progress import Log, Progress
from raydist.hooks.reporters import MLflow, Tune
from raydist.hooks.simple import Every, Profile, StopAt, WaitForStep
from raydist.hooks.tensorboard import TensorBoard
from raydist.hooks.watching import ReduceOnPlateau, StopOnMetric

__all__ = [
    "Context",
    "EvaluationHook",
    "Every",
    "ExportBest",
    "ExportFinal",
    "ExportLatest",
    "Hook",
    "KerasCallbacks",
    "Log",
    "MLflow",
    "Profile",
    "Progress",
    "ReduceOnPlateau",
    "SaveListener",
    "StopAt",
    "StopOnMetric",
    "TensorBoard",
    "Tune",
    "WaitForStep",
]
