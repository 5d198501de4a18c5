"""Runs the tiers in four pytest processes that all get the arguments given.

Only one of them starts Ray, and it reports as it goes. It often waits, so the others run beside it,
and each reports when it ends. Every test's duration goes to the folder `$DURATIONS`.
"""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

NO_TESTS = 5
DURATIONS = os.environ.get("DURATIONS", "build/tests")


def pytest(*tiers, quiet):
    durations = f"--junitxml={DURATIONS}/{'-'.join(tiers)}.xml"
    command = [sys.executable, "-m", "pytest", durations, *sys.argv[1:], "--tiers", *tiers]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} if quiet else {}
    done = subprocess.run(command, text=True, errors="replace", **pipes)
    if quiet and done.returncode != NO_TESTS:
        print(f"\n\n{' and '.join(tiers)}:\n{done.stdout}", flush=True)
    return done.returncode


def quietly(*tiers):
    return {tier: pytest(tier, quiet=True) for tier in tiers}


def main():
    with ThreadPoolExecutor(2) as threads:
        beside = threads.submit(quietly, "unit"), threads.submit(quietly, "local", "replicas")
        codes = {"workers, cluster, long": pytest("workers", "cluster", "long", quiet=False)}
    for future in beside:
        codes |= future.result()
    for tiers, code in codes.items():
        print(f"{tiers}: { {0: 'passed', NO_TESTS: 'no tests'}.get(code, 'FAILED') }")
    return set(codes.values()) - {NO_TESTS} != {0}


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(main())
    sys.exit(130)
