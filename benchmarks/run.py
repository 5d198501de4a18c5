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

RELEASE = "27ad809"
FITS = ("fit", "own_step")
DEFAULT = ("raydist", "limit", "one", *FITS, *report.PEERS)
OPTIONS = ("bfloat16", "float16", "xla")
# These have environments of their own, which `make peers` sets up. They are for CPUs.
APART = ("horovod", "torch", "jax")
# To keep five rounds short.
ONLY_ON = {
    "ray_train": ["mlp"],
    **{name: ["mlp", "wide"] for name in ("one", "own_step")},
    **{name: work.PLANS.keys() - {"normed"} for name in ("raydist", "release", "bare")},
    "fit": ["mlp", "wide", "normed"],
    **dict.fromkeys(("limit", "torch", "jax"), report.HEADLINE),
    "keras": [*report.HEADLINE, "normed"],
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


def command(contender, model, args):
    kind = contender if contender in report.PEERS else "fit" if contender in FITS else "raydist"
    python = getattr(args, kind).absolute() / "bin/python" if kind in APART else sys.executable
    script = Path(__file__).absolute().with_name(f"with_{kind}.py")
    own = [python, script, "--variant", contender, model]
    if contender == "horovod":
        hosts = ["-np", "2", "-H", "127.0.0.1:2", "--network-interface", "lo"]
        return [python.with_name("horovodrun"), "--gloo", *hosts, *own]
    return own


def release_in(folder, commit):
    """Takes an earlier commit's package from git, and returns the folder to import it from."""
    if not (target := Path(folder, "release")).exists():
        target.mkdir()
        git = ["git", "-C", Path(__file__).parents[1], "archive", commit, "raydist"]
        subprocess.run(["tar", "-x", "-C", target], input=subprocess.check_output(git), check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", target], check=True)
    return str(target)


def measure(command, scratch, commit):
    """Runs one contender in new processes, on `commit` if there is one, and returns its figures."""
    scratch.mkdir()
    environment = ENVIRONMENT | dict(os.environ)
    if commit:
        environment["PYTHONPATH"] = release_in(scratch.parent, commit)
    with (scratch / "log").open("w") as log:
        launched = time.time()
        # Ray's workers import from the driver's folder first, so that must not be a checkout.
        options = {"env": environment, "timeout": 900, "cwd": scratch}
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
    parser.add_argument(
        "--contenders", nargs="+", choices=(*DEFAULT, "release", *OPTIONS), default=DEFAULT
    )
    parser.add_argument("--against", default=RELEASE, help="the commit that is `release`")
    parser.add_argument("--rounds", type=int, default=5)
    for name in APART:
        parser.add_argument(f"--{name}", type=Path, default=f".venv-{name}", help="its environment")
    parser.add_argument("--gpus", type=int, help="train on so many GPUs, a worker to each")
    parser.add_argument(
        "--out", type=Path, default="runs/benchmark", help="for the JSON and the chart"
    )
    args = parser.parse_args()
    if args.gpus:
        os.environ["BENCHMARK_GPUS"] = str(args.gpus)
        print("The peers that use Gloo are for CPUs, and are left out.", file=sys.stderr)
        args.contenders = [each for each in args.contenders if each not in APART]
    for name in set(args.contenders) & set(APART):
        if not (getattr(args, name) / "bin/python").exists():
            parser.error(
                f"{getattr(args, name)} is no environment. Run `make peers`, or choose --contenders."
            )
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
                    *command(contender, model, args),
                    clicks if model == "recommender" else images,
                ]
                scratch = Path(folder, f"{number}-{model}-{contender}")
                figures = measure(own, scratch, args.against if contender == "release" else None)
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
