"""Trains across two hosts in network namespaces, whose link is free, limited or delayed. Needs root."""

import argparse
import contextlib
import fcntl
import json
import os
import queue
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import fashion
import report
import work

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import hosts

LINKS = ("free", "5 Gbit/s", "1 Gbit/s", "2 ms each way")
_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def relay(source, target, seconds):
    """Not every kernel has netem, so frames are held back here."""
    frames = queue.SimpleQueue()

    def pass_on():
        while True:
            due, frame = frames.get()
            time.sleep(max(due - time.monotonic(), 0))
            with contextlib.suppress(OSError):
                os.write(target, frame)

    threading.Thread(target=pass_on, daemon=True).start()
    with contextlib.suppress(OSError):
        while frame := os.read(source, 1 << 17):
            frames.put((time.monotonic() + seconds, frame))


def delayed_cable(cluster, seconds):
    def connect(host):
        ends = []
        for side, name in ((cluster.head, host.link), (host, "eth0")):
            ends.append(os.open("/dev/net/tun", os.O_RDWR))
            made = f"tap{side.pid}"
            fcntl.ioctl(
                ends[-1], _TUNSETIFF, struct.pack("16sH", made.encode(), _TAP_WITHOUT_HEADER)
            )
            subprocess.run(
                ["ip", "link", "set", made, "mtu", "65000", "netns", str(side.pid), "name", name],
                check=True,
            )
        for source, target in (ends, ends[::-1]):
            threading.Thread(target=relay, args=(source, target, seconds), daemon=True).start()

    return connect


@contextlib.contextmanager
def linked(link):
    with hosts.Cluster() as cluster:
        for _ in range(2):
            # A frame crosses two cables between the workers.
            host = cluster.add(connect=delayed_cable(cluster, 0.001) if "ms" in link else None)
            if "bit" in link:
                gbit = int(link.split()[0])
                limit = f"tc qdisc add dev eth0 root tbf rate {gbit}gbit burst {128 * gbit}k latency 20ms"
                host.run(*limit.split())
        yield cluster


def train(cluster, model, variant, data):
    with tempfile.TemporaryDirectory() as scratch:
        script = Path(__file__).absolute().with_name("with_raydist.py")
        cluster.head.run(sys.executable, script, model, data, scratch, "--variant", variant)
        figures = json.loads(Path(scratch, "figures.json").read_text())
    return f"{figures['rows_per_sec']:,.0f} ({figures['communication_share']:.0%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=fashion.DEBIAN)
    parser.add_argument("--models", nargs="+", choices=work.PLANS, default=["mlp"])
    args = parser.parse_args()
    columns = [(model, variant) for model in args.models for variant in ("float32", "bfloat16")]
    rows = [
        ["link", *(f"{model}, {variant}: rows/s (communication)" for model, variant in columns)]
    ]
    with tempfile.TemporaryDirectory() as folder:
        data = fashion.write_parquet(*fashion.load(args.data), Path(folder, "data"))
        for link in LINKS:
            with linked(link) as cluster:
                rows.append([link, *(train(cluster, *each, data) for each in columns)])
    print(report.markdown(rows))


if __name__ == "__main__":
    main()
