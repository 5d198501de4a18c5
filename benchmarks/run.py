"""Times raydist beside Ray Train and bare TensorFlow on Fashion-MNIST. See docs/performance.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fashion
import work

CONTENDERS = ("raydist", "ray_train", "bare")

# Every contender gets the settings that raydist gives its own workers.
ENVIRONMENT = {
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "TF_GRPC_WORKER_CACHE_QUEUES": "1",
    "TF_GRPC_WORKER_CACHE_THREADS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def measure(contender, model, data, scratch):
    """Runs one contender in new processes, and returns its figures."""
    script = Path(__file__).with_name(f"with_{contender}.py")
    environment = {**os.environ, **ENVIRONMENT}
    scratch.mkdir()
    with (scratch / "log").open("w") as log:
        launched = time.time()
        command = [sys.executable, script, model, data, scratch]
        status = subprocess.run(
            command, stdout=log, stderr=log, env=environment, timeout=900
        ).returncode
    if status:
        raise SystemExit(f"{contender} failed on {model}:\n{(scratch / 'log').read_text()[-4000:]}")
    figures = json.loads((scratch / "figures.json").read_text())
    figures["first_step_secs"] = figures.pop("first_step_at") - launched
    return figures


def table(results):
    lines = [
        "| model | contender | rows/s (range) | raydist's ratio | first step, s | raydist's ratio | loss |",
        "|---|---|---|---|---|---|---|",
    ]
    for model, by_contender in results.items():
        medians = {
            contender: {
                name: statistics.median(each[name] for each in rounds) for name in rounds[0]
            }
            for contender, rounds in by_contender.items()
        }
        for contender, median in medians.items():
            rates = [each["rows_per_sec"] for each in by_contender[contender]]
            rate_ratio, start_ratio = (
                f"{medians['raydist'][name] / median[name]:.2f}" if "raydist" in medians else ""
                for name in ("rows_per_sec", "first_step_secs")
            )
            lines.append(
                f"| {model} | {contender} | {median['rows_per_sec']:,.0f} ({min(rates):,.0f} to "
                f"{max(rates):,.0f}) | {rate_ratio} | {median['first_step_secs']:.1f} | {start_ratio} "
                f"| {median['loss']:.3f} |"
            )
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", default=fashion.DEBIAN, help="a folder with Fashion-MNIST's .gz files"
    )
    parser.add_argument("--models", nargs="+", choices=work.PLANS, default=list(work.PLANS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write every round's figures here")
    args = parser.parse_args()

    results = {model: {contender: [] for contender in args.contenders} for model in args.models}
    with tempfile.TemporaryDirectory() as folder:
        data = fashion.write_parquet(*fashion.load(args.data), Path(folder) / "data")
        # Interleaved, so that a slow spell of the machine hits all contenders alike.
        for number in range(args.rounds):
            for model in args.models:
                for contender in args.contenders:
                    scratch = Path(folder) / f"{number}-{model}-{contender}"
                    figures = measure(contender, model, data, scratch)
                    results[model][contender].append(figures)
                    shown = ", ".join(f"{name} {value:,.2f}" for name, value in figures.items())
                    print(f"round {number + 1}, {model}, {contender}: {shown}", file=sys.stderr)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    print(table(results))


if __name__ == "__main__":
    main()
