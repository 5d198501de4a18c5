"""Hooks that hand a job's figures to MLflow and to Ray Tune."""

import time
from typing import Any

from raydist.errors import ConfigError
from raydist.hooks.background import BackgroundWriter
from raydist.hooks.base import Context, Hook
from raydist.hooks.progress import LoggingHook
from raydist.util import checks, paths


class Reporter(LoggingHook):
    """The base of loggers. It reports each step once, even if a failure has it taken again."""

    def begin(self, context: Context) -> None:
        self._last = context.step, context.rows, time.monotonic()
        self._spent = context.times
        self._scored = context.step

    def after_run(self, context: Context) -> None:
        step, rows, then = self._last
        if context.scores is not None and context.step > self._scored:
            self._scored = context.step
            scores = {
                name: each for name, each in context.scores.items() if isinstance(each, float)
            }
            self._report(context, scores, are_scores=True)
        if context.step <= step:
            return
        self._last = context.step, context.rows, time.monotonic()
        seconds = self._last[2] - then
        scalars = {
            name: each
            for name, each in context.metrics.items()
            if isinstance(each, float)
            and name != "last_loss"
            and name not in (context.scores or ())
        }
        scalars |= {
            "steps_per_sec": (context.step - step) / seconds,
            "rows_per_sec": (context.rows - rows) / seconds,
        }
        before = self._spent
        self._spent = context.times
        shares = {
            f"time/{kind}": (each - before[kind]) / seconds for kind, each in self._spent.items()
        }
        self._report(context, scalars | shares | dict(context.learning_rates), are_scores=False)

    def before_last_save(self, context: Context) -> None:
        self.after_run(context)

    def _report(self, context: Context, scalars: dict[str, float], *, are_scores: bool) -> None:
        raise NotImplementedError


class MLflow(Reporter):
    """Logs metrics, learning rates and the pace every 10 seconds, or as often as asked.

    A resumed job goes on in the same MLflow run. If one is active in this process, that is used.

    Args:
        tracking_uri: By default MLflow's own, as from `MLFLOW_TRACKING_URI`.
        experiment: Its name. It is made if need be.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        experiment: str | None = None,
        every_steps: int | None = None,
        every_secs: float | None = None,
    ) -> None:
        super().__init__(
            every_steps=every_steps, every_secs=every_secs or (None if every_steps else 10)
        )
        try:
            import mlflow
        except ImportError:
            raise ConfigError("The MLflow hook needs MLflow: pip install mlflow-skinny.") from None
        if experiment is not None:
            checks.instance("experiment", experiment, str, "name")
        self._mlflow = mlflow
        self._experiment = experiment
        self._client = mlflow.MlflowClient(tracking_uri)
        self._run_id: str | None = None

    def before_job(self, context: Context) -> None:
        super().before_job(context)
        self._run_id = None

    def begin(self, context: Context) -> None:
        super().begin(context)
        active = self._mlflow.active_run()
        self._is_own = active is None or self._experiment is not None
        if not self._is_own:
            self._run_id = active.info.run_id
        self._model_dir = paths.resolve(context.model_dir)[1]
        self._is_open = False
        self._background = BackgroundWriter("MLflow")
        self._background.send(self._open)
        # So that the first checkpoint has the run's id.
        self._background.wait()

    def _open(self) -> None:
        """Called before each use, since a server that was down may have come back."""
        if self._is_open:
            return
        client = self._client
        if self._is_own and not self._resumes():
            name = self._experiment or "Default"
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
            self._run_id = client.create_run(experiment).info.run_id
        client.set_tag(self._run_id, "raydist.model_dir", self._model_dir)
        self._is_open = True

    def _resumes(self) -> bool:
        try:
            if self._run_id:
                self._client.update_run(self._run_id, "RUNNING")
        except self._mlflow.exceptions.MlflowException as error:
            if error.get_http_status_code() >= 500 and error.error_code != "INVALID_STATE":
                raise
            return False  # The run was deleted, or is on another server.
        return bool(self._run_id)

    def _report(self, context: Context, scalars: dict[str, float], *, are_scores: bool) -> None:
        now = int(time.time() * 1000)
        metric = self._mlflow.entities.Metric
        metrics = [metric(name, each, now, context.step) for name, each in scalars.items()]

        def log() -> None:
            self._open()
            self._client.log_batch(self._run_id, metrics)

        self._background.send(log)

    def end(self, context: Context) -> None:
        status = "FINISHED" if context.is_finished else "FAILED"

        def terminate() -> None:
            if self._is_own and self._is_open:
                self._client.set_terminated(self._run_id, status)

        self._background.send(terminate)
        self._background.close()

    def get_state(self) -> Any:
        return self._run_id

    def set_state(self, state: Any) -> None:
        self._run_id = state


class Tune(Hook):
    """Reports `step`, `epoch` and the metrics to the Ray Tune trial that the job runs in.

    It reports after each evaluation, or with none at the end of each epoch and of the job. Tune may
    end the process at any report, so the step is saved first.
    """

    def __init__(self) -> None:
        super().__init__()

    def begin(self, context: Context) -> None:
        from ray import tune

        if not tune.get_context().get_trial_id():
            raise ConfigError("The Tune hook works only inside a Ray Tune trial.")
        self._report = tune.report
        self._reported = context.step

    def after_run(self, context: Context) -> None:
        if self._is_due(context):
            context.save()

    def before_run(self, context: Context) -> None:
        if self._is_due(context):
            self._tell(context)

    def after_job(self, context: Context) -> None:
        self._tell(context)

    def _is_due(self, context: Context) -> bool:
        return context.scores is not None if context.has_validation else context.ends_epoch

    def _tell(self, context: Context) -> None:
        if context.step > self._reported:
            self._reported = context.step
            context.wait_for_saves()
            # If the trial is stopped, this raises SystemExit.
            self._report({**context.logs, "step": context.step, "epoch": context.epoch})
