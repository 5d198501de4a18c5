"""Exporters, for `train_and_evaluate`.

Each writes `path/<step>/`, the layout that TF Serving watches, or one file if `path` ends in `.keras`.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

from raydist import checks, outputs, paths
from raydist.hooks.base import DriverHook
from raydist.hooks.watching import is_better, reading

SAVED_MODEL = "saved_model.pb"


class Exporter(DriverHook):
    def __init__(
        self, path: str | os.PathLike[str], signatures: Mapping[str, Any] | None, keep: int | None
    ) -> None:
        self._path = paths.lasting(checks.path("path", path))
        self._signatures = signatures
        self._keep = checks.optional_whole("keep", keep)
        self._reset()

    def _reset(self) -> None:
        self._state: dict[str, Any] = {"steps": [], "best": None, "by": None}

    def get_state(self) -> Any:
        return {"path": paths.resolve(self._path)[1], **self._state}

    def set_state(self, state: Any) -> None:
        if state["path"] == paths.resolve(self._path)[1]:
            self._state = {name: state[name] for name in self._state}

    def _check(self, check_signatures: Callable[[Any, str], Any]) -> None:
        check_signatures(self._signatures, self._path)

    def _after_evaluation(self, context: Any) -> None:
        """The scores are in `context.metrics`."""

    def _export(self, context: Any) -> None:
        if paths.resolve(self._path)[1].endswith(".keras"):
            context._export(self._path, self._signatures)
            return
        context._export(paths.join(self._path, str(context.step)), self._signatures)
        steps = sorted({*self._state["steps"], context.step})
        while self._keep and len(steps) > self._keep:
            outputs.delete_folder(paths.join(self._path, str(steps.pop(0))), mark=SAVED_MODEL)
        self._state["steps"] = steps


class ExportLatest(Exporter):
    """Exports after each evaluation, and keeps the newest `keep` exports."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        keep: int = 5,
        signatures: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(path, signatures, keep)

    def _after_evaluation(self, context: Any) -> None:
        self._export(context)


class ExportBest(Exporter):
    """Exports after each evaluation whose `metric` is the best so far."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        metric: str = "val_loss",
        mode: str = "min",
        keep: int = 5,
        signatures: Mapping[str, Any] | None = None,
    ) -> None:
        checks.instance("metric", metric, str, "metric's name")
        checks.one_of("mode", mode, ("min", "max"))
        super().__init__(path, signatures, keep)
        self._metric, self._mode = metric, mode

    def _after_evaluation(self, context: Any) -> None:
        value = reading(context.metrics, self._metric)
        by = [self._metric, self._mode]
        if is_better(value, self._state["best"] if self._state["by"] == by else None, self._mode):
            self._export(context)
            self._state.update(best=value, by=by)


class ExportFinal(Exporter):
    """Exports when training ends."""

    _has_last_work = True

    def __init__(
        self, path: str | os.PathLike[str], *, signatures: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(path, signatures, None)

    def _finish(self, context: Any) -> None:
        self._export(context)
