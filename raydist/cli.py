"""Implements the `raydist` command: `run`, `status`, `doctor` and `watch-spot`."""

import argparse
import contextlib
import functools
import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from raydist.checkpoint.store import Store
from raydist.driver import health
from raydist.errors import ConfigError, RaydistError
from raydist.fitting.routing import script
from raydist.fitting.routing.distribute import distribute
from raydist.hooks import status
from raydist.util import checks
from raydist.util.redact import redacted

_DEFAULT_WORKERS = 2
_PLOT_WIDTH = 60
_PLOT_HEIGHT = 8
_STATUS_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(
        ["state", "error", "updated", "step", "last_step", "epoch", "workers", "rows_per_sec"]
    ),
    "metrics": {},
    "times": {},
    "failures": [],
    "curve": [],
}

# The block of `run` lasts as long as the process, since a script's threads may outlast its last line.
_until_exit = contextlib.ExitStack()


class _RedactingParser(argparse.ArgumentParser):
    """Parses arguments, and redacts credentials in any URI that its errors repeat."""

    def error(self, message: str) -> NoReturn:
        super().error(redacted(message))


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    parser = _RedactingParser(prog="raydist")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser(
        "run",
        help="run a Keras script, with its fit, evaluate and predict on workers",
        usage="raydist run [options] SCRIPT [its arguments]",
    )
    command.add_argument(
        "--workers",
        type=int,
        metavar="N",
        help=f"how many workers; by default {_DEFAULT_WORKERS}, or one for each GPU",
    )
    command.add_argument("--model-dir", help="keep checkpoints there, and resume from them")
    wanted = command.add_mutually_exclusive_group()
    wanted.add_argument("--gpus", type=int, metavar="N", help="use so many GPUs in all")
    wanted.add_argument("--tpu", action="store_true", help="use one TPU host")
    command.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    command.set_defaults(run=_prepare_script)
    command = commands.add_parser("status", help="show where a job stands")
    command.add_argument("model_dir", metavar="MODEL_DIR", help="the job's folder or URI")
    command.add_argument("--json", action="store_true")
    command.set_defaults(run=_status)
    command = commands.add_parser(
        "doctor", help="check the Ray cluster that is there, or this machine"
    )
    command.add_argument("--model-dir", help="check that checkpoints can be kept there")
    command.add_argument(
        "--input", action="append", default=[], help="check that all nodes read this"
    )
    wanted = command.add_mutually_exclusive_group()
    wanted.add_argument("--gpus", type=int, metavar="N", help="wait for so many GPUs, and try them")
    wanted.add_argument("--tpu", action="store_true", help="wait for a TPU host, and try it")
    command.set_defaults(run=_doctor)
    command = commands.add_parser(
        "watch-spot", help="drain this Ray node when its cloud gives notice"
    )
    command.add_argument("cloud", choices=("aws", "gcp"))
    command.add_argument("--address", required=True, help="the head's, as HOST:6379")
    command.add_argument("--metadata-url", help="in place of the cloud's metadata service")
    command.set_defaults(run=_watch_spot)
    options = parser.parse_args(arguments)
    try:
        result = options.run(options)
    except BrokenPipeError:
        sys.stdout = sys.stderr  # The reader has gone, so nothing is left to flush at exit.
        return 1
    except RaydistError as error:
        print(f"raydist: {error}", file=sys.stderr)
        return 1
    # What a script raises is its own, so it runs outside those handlers.
    if callable(result):
        result()
        return 0
    return int(result)


def _prepare_script(options: argparse.Namespace) -> Callable[[], None]:
    """Sets this process up for the script, and returns the function that runs it."""
    line = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not line:
        raise ConfigError("run needs a script, as in: raydist run --workers 4 train.py")
    path, *arguments = line
    try:
        with open(path, "rb") as file:
            source = file.read()
    except OSError as error:
        raise ConfigError(
            f"can't read the script {path!r}: {error.strerror}. Give the path of a Python file, as "
            "in: raydist run train.py"
        ) from None
    wanted = _scaling_fields(options)
    # Importing Ray puts a folder of its own first.
    paths = list(sys.path)
    from ray.train import ScalingConfig

    from raydist.runtime import ray_compat

    _until_exit.enter_context(distribute(ScalingConfig(**wanted), model_dir=options.model_dir))
    ray_compat.keep_stdout_for_script()
    script.search_beside(path, paths)
    return functools.partial(script.run, path, source, arguments)


def _scaling_fields(options: argparse.Namespace) -> dict[str, Any]:
    """Returns the fields of the `ScalingConfig` that the options of `run` ask for."""
    workers = checks.optional_whole("--workers", options.workers)
    gpus = checks.optional_whole("--gpus", options.gpus)
    if options.tpu:
        if workers not in (None, 1):
            raise ConfigError(
                "--tpu uses one host, whose cores are the replicas. Leave out --workers."
            )
        return {"use_tpu": True}
    if gpus is None:
        return {"num_workers": workers or _DEFAULT_WORKERS}
    workers = workers or gpus
    if gpus % workers:
        raise ConfigError(
            f"--gpus {gpus} can't be divided evenly among --workers {workers}. It counts the GPUs "
            "of all workers together."
        )
    return {
        "num_workers": workers,
        "use_gpu": True,
        "resources_per_worker": {"GPU": gpus // workers},
    }


def _status(options: argparse.Namespace) -> int:
    store = Store(options.model_dir)
    found = status.current(store)
    found = {name: found.get(name, default) for name, default in _STATUS_DEFAULTS.items()}
    found["checkpoints"] = store.steps(undamaged=True)
    print(
        json.dumps(_without_nonfinite(found)) if options.json else "\n".join(_status_lines(found))
    )
    return 0


def _without_nonfinite(value: Any) -> Any:
    """Returns the value with `None` for each NaN or infinity in it, since JSON has neither."""
    if isinstance(value, dict):
        return {name: _without_nonfinite(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_nonfinite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _status_lines(found: dict[str, Any]) -> list[str]:
    """Returns the lines that `raydist status` prints."""
    last = found["last_step"]
    rate = found["rows_per_sec"]
    spent = found["times"]
    failures = found["failures"]
    age = ""
    if found["updated"]:
        age = f", last heard from {time.time() - found['updated']:,.0f} s ago"
    rows = {
        "state": found["state"] + age,
        "step": f"{found['step']}{f' of {last}' if last else ''}, epochs done: {found['epoch']}",
        "rate": rate and f"{rate:,.0f} rows/s, workers: {found['workers']}",
        "metrics": ", ".join(
            f"{name} {each:.4g}"
            for name, each in found["metrics"].items()
            if isinstance(each, float)
        ),
        "time": spent
        and ", ".join(f"{kind} {each / sum(spent.values()):.0%}" for kind, each in spent.items()),
        "advice": spent and health.speed_advice(spent),
        "checkpoints": ", ".join(map(str, found["checkpoints"])) or "none",
        "failures": str(len(failures)),
    }
    lines = [f"{name:<12}{text}" for name, text in rows.items() if text]
    if found["error"]:
        first, *rest = found["error"].splitlines()
        lines[1:1] = [f"{'error':<12}{first}", *(f"{'':<12}{line}" for line in rest[-20:])]
    lines += [f"  step {each['step']}: {each['cause'].splitlines()[0]}" for each in failures[-5:]]
    lines += _plot(found["curve"])
    # A metric's name or an error's text must not reach the terminal as control codes.
    return ["".join(char if char.isprintable() else "?" for char in line) for line in lines]


def _plot(curve: Sequence[Sequence[float]]) -> list[str]:
    """Returns the lines of a text plot of (step, loss) points, or none for fewer than two."""
    import numpy as np

    if len(curve) < 2:
        return []
    steps, losses = np.transpose(curve)
    shown = np.interp(np.linspace(steps[0], steps[-1], _PLOT_WIDTH), steps, losses)
    low = shown.min()
    high = shown.max()
    levels = np.rint((shown - low) / ((high - low) or 1) * (_PLOT_HEIGHT - 1))
    labels = {_PLOT_HEIGHT - 1: f"{high:.4g}", _PLOT_HEIGHT // 2: "loss", 0: f"{low:.4g}"}
    lines = [
        f"{labels.get(row, ''):>10} |"
        + "".join("*" if each == row else " " for each in levels).rstrip()
        for row in reversed(range(_PLOT_HEIGHT))
    ]
    return [
        "",
        *lines,
        f"{'step':>10}  {steps[0]:<{_PLOT_WIDTH // 2}.0f}{steps[-1]:>{_PLOT_WIDTH // 2}.0f}",
    ]


def _doctor(options: argparse.Namespace) -> int:
    from raydist.doctor.examine import examine

    problems = examine(
        functools.partial(print, flush=True),
        gpus=checks.optional_whole("--gpus", options.gpus),
        tpu=options.tpu,
        model_dir=options.model_dir,
        inputs=options.input,
    )
    return bool(problems)


def _watch_spot(options: argparse.Namespace) -> int:
    from raydist.cluster import spot

    spot.watch(options.cloud, options.address, options.metadata_url)
    return 0
