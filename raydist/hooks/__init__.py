"""Provides the hook API and the ready hooks. A hook is code that is called between runs."""

from raydist.hooks.base import Context, EvaluationHook, Hook, SaveListener
from raydist.hooks.callbacks import KerasCallbacks
from raydist.hooks.exporters import ExportBest, ExportFinal, ExportLatest
from raydist.hooks.monitoring import ReduceOnPlateau, StopOnMetric
from raydist.hooks.progress import Log, Progress
from raydist.hooks.reporters import MLflow, TensorBoard, Tune
from raydist.hooks.simple import Every, Profile, StopAt, WaitForStep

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
