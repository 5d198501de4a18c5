"""Times raydist beside its peers. See docs/performance.md."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fashion
import numpy as np
import report
import work

PEERS = ("ray_train", "bare", "horovod", "keras")
FITS = ("fit", "own_step")
DEFAULT = ("raydist", "limit", "one", *FITS, *PEERS)
OPTIONS = ("bfloat16", "float16", "xla")
# So that five rounds take under an hour.
ONLY_ON = {
    "ray_train": ["mlp"],
    "limit": ["mlp", "wide", "cnn"],
    "one": ["mlp", "wide"],
    **{name: ["mlp", "wide"] for name in FITS},
    "keras": ["mlp", "wide"],
}

# Every contender gets the settings that raydist gives its own workers.
ENVIRONMENT = {
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "TF_GRPC_WORKER_CACHE_QUEUES": "1",
    "TF_GRPC_WORKER_CACHE_THREADS": "1",
    "HOROVOD_CYCLE_TIME": "0.5",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def command(contender, horovod):
    kind = contender if contender in PEERS else "fit" if contender in FITS else "raydist"
    script = Path(__file__).with_name(f"with_{kind}.py")
    if contender == "horovod":
        hosts = ["-np", "2", "-H", "127.0.0.1:2", "--network-interface", "lo"]
        return [horovod / "bin/horovodrun", "--gloo", *hosts, horovod / "bin/python", script]
    return [sys.executable, script, "--variant", contender]


def measure(command, scratch):
    """Runs one contender in new processes, and returns its figures."""
    scratch.mkdir()
    with (scratch / "log").open("w") as log:
        launched = time.time()
        options = {"env": ENVIRONMENT | dict(os.environ), "timeout": 900}
        status = subprocess.run([*command, scratch], stdout=log, stderr=log, **options).returncode
    if status:
        raise SystemExit(f"{scratch.name} failed:\n{(scratch / 'log').read_text()[-4000:]}")
    figures = json.loads((scratch / "figures.json").read_text())
    figures["first_step_secs"] = figures.pop("first_step_at") - launched
    return figures


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", default=fashion.DEBIAN, help="a folder with Fashion-MNIST's .gz files"
    )
    parser.add_argument("--models", nargs="+", choices=work.PLANS, default=list(work.PLANS))
    parser.add_argument("--contenders", nargs="+", choices=DEFAULT + OPTIONS, default=DEFAULT)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--horovod", type=Path, default=".venv-horovod", help="its environment")
    parser.add_argument("--gpus", type=int, help="train on so many GPUs, a worker to each")
    parser.add_argument(
        "--out", type=Path, default="runs/benchmark", help="for the JSON and the chart"
    )
    args = parser.parse_args()
    if args.gpus:
        os.environ["BENCHMARK_GPUS"] = str(args.gpus)
        print("Horovod with Gloo is for CPUs, and is left out.", file=sys.stderr)
        args.contenders = [each for each in args.contenders if each != "horovod"]
    if "horovod" in args.contenders and not (args.horovod / "bin/horovodrun").exists():
        parser.error(f"{args.horovod} has no Horovod. Run `make horovod`, or choose --contenders.")
    return args


def main():
    args = arguments()
    pairs = [
        (model, contender)
        for model in args.models
        for contender in args.contenders
        if model in ONLY_ON.get(contender, work.PLANS)
    ]
    results = {model: {} for model, _ in pairs}
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        images, clicks = Path(folder, "images"), Path(folder, "clicks")
        for path, arrays in ((images, fashion.load(args.data)), (clicks, work.clicks())):
            fashion.write_parquet(*arrays, path)
            np.savez(path, *arrays)
        if set(args.contenders) & set(OPTIONS):
            fashion.write_parquet(*fashion.load(args.data, "t10k"), Path(f"{images}-test"))
        # Interleaved, so that a slow spell of the machine hits all contenders alike.
        for number in range(1, args.rounds + 1):
            for model, contender in pairs:
                own = [
                    *command(contender, args.horovod.absolute()),
                    model,
                    clicks if model == "recommender" else images,
                ]
                figures = measure(own, Path(folder, f"{number}-{model}-{contender}"))
                results[model].setdefault(contender, []).append(figures)
                shown = ", ".join(
                    f"{name} {value:,.3f}" for name, value in figures.items() if value
                )
                print(f"round {number}, {model}, {contender}: {shown}", file=sys.stderr)
                (args.out / "results.json").write_text(json.dumps(results, indent=1))
    print(report.tables(results))
    report.chart(results, args.out / "speed.png")
    if unequal := report.unequal_losses(results):
        raise SystemExit(f"These did not reach raydist's loss, so their work differs: {unequal}")


if __name__ == "__main__":
    main()
