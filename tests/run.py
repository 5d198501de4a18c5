"""Runs the tiers in several pytest processes that all get the arguments given.

Only one of them starts Ray, and it reports as it goes. It takes longest, so the others get only the
CPU time that it leaves idle, and each reports when it ends. `$ONLY` may be "with-ray" or
"without-ray". Every test's duration goes to the folder `$DURATIONS`.
"""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NO_TESTS = 5
DURATIONS = os.environ.get("DURATIONS", "build/tests")
ONLY = os.environ.pop("ONLY", None)
# `nice` would not do, since Ray's workers are nearly as nice as a process can be.
WHEN_IDLE = ["chrt", "--idle", "0"] if shutil.which("chrt") else ["nice", "-n", "19"]
# The longest come first, so that the last two end at about the same time.
IDLE_RUNS = [
    *(["local", "--share", str(share), "3"] for share in (1, 2, 3)),
    ["replicas"],
    ["unit"],
]


def with_jemalloc():
    """Tests spend most of their time on graphs, and a tenth less with the allocator that Ray has."""
    library = Path(importlib.util.find_spec("ray").origin).with_name("core") / "libjemalloc.so"
    return {"LD_PRELOAD": str(library), **os.environ} if library.exists() else None


def pytest(tiers, *, quiet=True, when_idle=False):
    """Returns the run's name and its exit code. Further options may follow the tiers."""
    name = "-".join(each for each in tiers if not each.startswith("--"))
    options = [f"--junitxml={DURATIONS}/{name}.xml", *["--timeout=900"] * when_idle]
    command = [sys.executable, "-m", "pytest", *options, *sys.argv[1:], "--tiers", *tiers]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} if quiet else {}
    command = [*WHEN_IDLE * when_idle, *command]
    done = subprocess.run(command, env=with_jemalloc(), text=True, errors="replace", **pipes)
    if quiet and done.returncode != NO_TESTS:
        print(f"\n\n{name}:\n{done.stdout}", flush=True)
    return name, done.returncode


def main():
    threads, beside, codes = ThreadPoolExecutor(2), [], []
    try:
        if ONLY != "with-ray":
            beside.append(threads.submit(pytest, ["timed"]))
            beside += [threads.submit(pytest, each, when_idle=True) for each in IDLE_RUNS]
        if ONLY != "without-ray":
            codes.append(pytest(["workers", "cluster", "long"], quiet=False))
        codes += [future.result() for future in beside]
    finally:
        threads.shutdown(cancel_futures=True)
    for name, code in codes:
        print(f"{name}: { {0: 'passed', NO_TESTS: 'no tests'}.get(code, 'FAILED') }")
    return {code for _, code in codes} - {NO_TESTS} != {0}


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(main())
    sys.exit(130)
