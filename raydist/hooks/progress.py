"""Shows training's progress. `train` adds one of these hooks, unless it is given one."""

import sys
import time
from collections.abc import Sequence

from tqdm import tqdm

from raydist.hooks.base import Context, Hook
from raydist.util.log import logger


class LoggingHook(Hook):
    """Serves as the base of hooks that log. It has `after_run` called after each evaluation too."""

    _evaluated_at = 0

    def before_job(self, context: Context) -> None:
        self._evaluated_at = 0

    def after_evaluation(self, context: Context) -> None:
        self._evaluated_at = context.step

    def next_due_step(self, step: int) -> int | None:
        return self._evaluated_at if self._evaluated_at == step + 1 else None

    def has_last_work(self) -> bool:
        return False


class _ProgressDisplay(LoggingHook):
    """Formats the job's progress. Its rates omit the first run, which is mostly compilation."""

    shows_progress = True

    def begin(self, context: Context) -> None:
        self._first_step = context.step
        # The time, the step and the rows at which the rates start to count.
        self._since: tuple[float, int, int] | None = None

    def before_run(self, context: Context) -> None:
        if self._since is None and context.step > self._first_step:
            self._since = time.monotonic(), context.step, context.rows

    def _fields(self, context: Context) -> list[str]:
        """Returns the parts of a progress line, with the most important ones first."""
        last = context.total_steps
        scalars = [
            f"{name} {value:.4g}"
            for name, value in context.logs.items()
            if isinstance(value, float)
        ]
        main = [
            f"step {context.step}" + (f"/{last}" if last else ""),
            f"epoch {context.epoch + (not context.ends_epoch)}",
            *scalars[:1],
        ]
        details = scalars[1:]
        if self._since and context.step > self._since[1]:
            start_time, start_step, start_rows = self._since
            seconds = time.monotonic() - start_time
            steps = context.step - start_step
            main.append(f"{(context.rows - start_rows) / seconds:,.0f} rows/s")
            details.append(f"{steps / seconds:,.1f} steps/s")
            if last:
                seconds_left = seconds / steps * (last - context.step)
                main.append(f"{tqdm.format_interval(seconds_left)} left")
        return main + details


class Log(_ProgressDisplay):
    """Logs a plain line of progress every 10 seconds, or as `every_steps` or `every_secs` says.

    It also logs one after each evaluation, and one at the end.
    """

    def __init__(self, *, every_steps: int | None = None, every_secs: float | None = None) -> None:
        if every_steps is None and every_secs is None:
            every_secs = 10
        super().__init__(every_steps=every_steps, every_secs=every_secs)

    def begin(self, context: Context) -> None:
        super().begin(context)
        self._logged_step = context.step

    def after_run(self, context: Context) -> None:
        self._logged_step = context.step
        logger.info("%s", ", ".join(self._fields(context)))

    def end(self, context: Context) -> None:
        if context.step != self._logged_step:
            self.after_run(context)


class Progress(_ProgressDisplay):
    """Draws one progress bar, in a terminal or a notebook."""

    def __init__(self) -> None:
        super().__init__()

    def begin(self, context: Context) -> None:
        super().begin(context)
        last = context.total_steps
        self._bar = tqdm(
            desc="compiling",
            total=last,
            initial=context.step,
            # A notebook shows standard error as a warning.
            file=sys.stdout if _in_notebook() else sys.stderr,
            dynamic_ncols=not _in_notebook(),
            miniters=1,
            bar_format="{percentage:3.0f}%|{bar:10}| {desc}" if last else "{desc}",
        )

    def after_run(self, context: Context) -> None:
        self._bar.set_description_str(", ".join(self._fields(context)), refresh=False)
        self._bar.update(context.step - self._bar.n)

    def end(self, context: Context) -> None:
        self._bar.close()


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


def with_display(hooks: Sequence[Hook]) -> list[Hook]:
    """Returns the hooks, with a progress display added unless one of them is such a display.

    A terminal or a notebook gets a bar, and any other output gets plain lines.
    """
    if any(hook.shows_progress for hook in hooks):
        return list(hooks)
    return [Progress() if sys.stderr.isatty() or _in_notebook() else Log(), *hooks]
