"""The `raydist` command."""

import argparse
import functools
import json
import math
import sys
import time
from collections.abc import Sequence
from typing import Any, NoReturn

from raydist.checkpoint.store import Store
from raydist.driver import times
from raydist.errors import RaydistError
from raydist.hooks import status
from raydist.util import checks
from raydist.util.redact import redacted

_WIDTH, _HEIGHT = 60, 8
_KEYS: dict[str, Any] = {
    **dict.fromkeys(
        ["state", "error", "updated", "step", "last_step", "epoch", "workers", "rows_per_sec"]
    ),
    "metrics": {},
    "times": {},
    "failures": [],
    "curve": [],
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redacted(message))


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="raydist")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    own = commands.add_parser("status", help="show where a job stands")
    own.add_argument("model_dir", metavar="MODEL_DIR", help="the job's folder or URI")
    own.add_argument("--json", action="store_true")
    own.set_defaults(run=_status)
    own = commands.add_parser("doctor", help="check the Ray cluster that is there, or this machine")
    own.add_argument("--model-dir", help="check that checkpoints can be kept there")
    own.add_argument("--input", action="append", default=[], help="check that all nodes read this")
    wanted = own.add_mutually_exclusive_group()
    wanted.add_argument("--gpus", type=int, metavar="N", help="wait for so many GPUs, and try them")
    wanted.add_argument("--tpu", action="store_true", help="wait for a TPU host, and try it")
    own.set_defaults(run=_doctor)
    own = commands.add_parser("watch-spot", help="drain this Ray node when its cloud gives notice")
    own.add_argument("cloud", choices=("aws", "gcp"))
    own.add_argument("--address", required=True, help="the head's, as HOST:6379")
    own.add_argument("--metadata-url", help="in place of the cloud's metadata service")
    own.set_defaults(run=_watch_spot)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except BrokenPipeError:
        sys.stdout = sys.stderr  # The reader has gone, so nothing is left to flush at exit.
        return 1
    except RaydistError as error:
        print(f"raydist: {error}", file=sys.stderr)
        return 1


def _status(options: argparse.Namespace) -> int:
    store = Store(options.model_dir)
    found = status.current(store)
    found = {name: found.get(name, default) for name, default in _KEYS.items()}
    found["checkpoints"] = store.steps(undamaged=True)
    print(json.dumps(_strict(found)) if options.json else "\n".join(_lines(found)))
    return 0


def _strict(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {name: _strict(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _lines(found: dict[str, Any]) -> list[str]:
    last, rate, spent = (found.get(name) for name in ("last_step", "rows_per_sec", "times"))
    age = (
        f", last heard from {time.time() - found['updated']:,.0f} s ago" if found["updated"] else ""
    )
    failures = found.get("failures", [])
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
        "advice": spent and times.advice(spent),
        "checkpoints": ", ".join(map(str, found["checkpoints"])) or "none",
        "failures": str(len(failures)),
    }
    lines = [f"{name:<12}{text}" for name, text in rows.items() if text]
    if found["error"]:
        first, *rest = found["error"].splitlines()
        lines[1:1] = [f"{'error':<12}{first}", *(f"{'':<12}{line}" for line in rest[-20:])]
    lines += [f"  step {each['step']}: {each['cause'].splitlines()[0]}" for each in failures[-5:]]
    lines += _plot(found.get("curve", []))
    # A metric's name or an error's text must not reach the terminal as control codes.
    return ["".join(char if char.isprintable() else "?" for char in line) for line in lines]


def _plot(curve: Sequence[Sequence[float]]) -> list[str]:
    import numpy as np

    if len(curve) < 2:
        return []
    steps, losses = np.transpose(curve)
    shown = np.interp(np.linspace(steps[0], steps[-1], _WIDTH), steps, losses)
    low = shown.min()
    high = shown.max()
    levels = np.rint((shown - low) / ((high - low) or 1) * (_HEIGHT - 1))
    labels = {_HEIGHT - 1: f"{high:.4g}", _HEIGHT // 2: "loss", 0: f"{low:.4g}"}
    lines = [
        f"{labels.get(row, ''):>10} |"
        + "".join("*" if each == row else " " for each in levels).rstrip()
        for row in reversed(range(_HEIGHT))
    ]
    return ["", *lines, f"{'step':>10}  {steps[0]:<{_WIDTH // 2}.0f}{steps[-1]:>{_WIDTH // 2}.0f}"]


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
