"""Bare MultiWorkerMirroredStrategy processes, with the data in memory."""

import json
import os
import socket
import subprocess
import sys

import fashion
import peer
import pyarrow.parquet as pq
import work


def worker(args):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in args.ports]}
    os.environ["TF_CONFIG"] = json.dumps(
        {"cluster": cluster, "task": {"type": "worker", "index": args.rank}}
    )
    images, labels = (
        each[args.rank :: work.WORKERS] for each in fashion.as_arrays(pq.read_table(args.data))
    )

    def make_dataset(tf):
        # Shuffling indices and gathering whole batches costs far less than shuffling rows.
        x, y = tf.constant(images), tf.constant(labels)
        batch = work.BATCH // work.WORKERS
        usable = len(labels) // batch * batch

        def epoch(_):
            order = tf.reshape(tf.random.shuffle(tf.range(len(labels)))[:usable], [-1, batch])
            return tf.data.Dataset.from_tensor_slices((tf.gather(x, order), tf.gather(y, order)))

        return tf.data.Dataset.counter().flat_map(epoch).prefetch(4)

    peer.fit(args.model, args.scratch, make_dataset)


def main():
    args = work.arguments()
    if args.rank is not None:
        return worker(args)
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(work.WORKERS)]
    ports = [str(each.getsockname()[1]) for each in sockets]
    for each in sockets:
        each.close()
    processes = [
        subprocess.Popen([sys.executable, *sys.argv, "--rank", str(rank), "--ports", *ports])
        for rank in range(work.WORKERS)
    ]
    return max(abs(process.wait()) for process in processes)


if __name__ == "__main__":
    sys.exit(main())
