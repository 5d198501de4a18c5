"""Bare MultiWorkerMirroredStrategy processes, with the data in memory."""

import json
import os
import socket
import subprocess
import sys

import peer
import work


def worker(args):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in args.ports]}
    os.environ["TF_CONFIG"] = json.dumps(
        {"cluster": cluster, "task": {"type": "worker", "index": args.rank}}
    )
    if work.on_gpus():
        os.environ["CUDA_VISIBLE_DEVICES"] = str(args.rank)
    built = peer.mirrored(
        args.model, lambda tf: peer.in_memory(tf, args.data, args.rank, work.workers())
    )
    peer.fit(*built, args.model, args.scratch, args.rank == 0)


def main():
    args = work.arguments()
    if args.rank is not None:
        return worker(args)
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(work.workers())]
    ports = [str(each.getsockname()[1]) for each in sockets]
    for each in sockets:
        each.close()
    processes = [
        subprocess.Popen([sys.executable, *sys.argv, "--rank", str(rank), "--ports", *ports])
        for rank in range(work.workers())
    ]
    return max(abs(process.wait()) for process in processes)


if __name__ == "__main__":
    sys.exit(main())
