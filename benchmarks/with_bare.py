"""Bare MultiWorkerMirroredStrategy processes, with the data in memory."""

import json
import os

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


if __name__ == "__main__":
    peer.on_each_rank(worker)
