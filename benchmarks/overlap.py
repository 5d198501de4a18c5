"""How much of the communication between two hosts is hidden behind computing. Needs root.

The model has the projection's 25 MB of gradients, spread evenly over its depth. One job takes single
steps in turn: as it is, with all gradients sent after the backward pass, and with nothing sent.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import links
import numpy as np
import ray
import report
import work

import raydist

WIDTH, DEPTH = 512, 24


def model_fn():
    import keras

    from raydist.engine.engine import Engine

    run = Engine.run

    def noted(engine, *args):
        engine.run_again = lambda: run(engine, *args)
        return run(engine, *args)

    Engine.run = noted
    layers = [keras.layers.Dense(WIDTH, "tanh") for _ in range(DEPTH)]
    model = keras.Sequential([keras.Input((WIDTH,)), *layers, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(1e-6), "mse")
    return model


def take_turns(actor, turns):
    """On each worker, with a core of its own. Returns the seconds of each step."""
    from raydist.engine.comm.links import Link
    from raydist.engine.step.loop_cache import LoopCache

    def unsent(_, sent, into, plus, longest):
        into[: len(sent)], into[len(sent) :] = sent[: len(into)], 0

    engine, cores, hop = actor._worker._engine, sorted(os.sched_getaffinity(0)), Link.hop
    replicas, loops, secs = engine.built.replicas, engine._loops, []
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), [cores[replicas.rank % len(cores)]])
    replicas.comm.rounds = lambda items: [items] if items else []
    at_the_end = LoopCache(engine._updater, engine._trace)
    for own_loops, own_hop in ((loops, hop), (at_the_end, hop), (loops, unsent)) * (turns + 1):
        replicas.comm.ring.sum(np.zeros(1))
        engine._loops, Link.hop, began = own_loops, own_hop, time.perf_counter()
        engine.run_again()
        secs.append(time.perf_counter() - began)
        Link.hop = hop
    return secs[3:]


def measure(is_sharded, args):
    from ray.train import ScalingConfig

    x = np.random.default_rng(work.SEED).normal(size=(args.batch, WIDTH)).astype("float32")
    scaling, config = ScalingConfig(num_workers=2), raydist.Config(shard_optimizer=is_sharded)
    with (
        tempfile.TemporaryDirectory() as folder,
        raydist.Trainer(model_fn, folder, scaling=scaling, config=config) as trainer,
    ):
        rows = raydist.Input({"x": x, "y": x[:, :1]}, label="y", batch_size=args.batch)
        trainer.train(rows, steps=1)
        actors = trainer._executor.group._actors
        secs = ray.get([each.__ray_call__.remote(take_turns, args.turns) for each in actors])
    *linked, alone = 1000 * np.max(secs, 0).reshape(-1, 3).T
    added = [statistics.quantiles(each - alone) for each in linked]
    cells = [f"{middle:.0f} ({low:.0f} to {high:.0f})" for low, middle, high in added]
    first, second = 1000 * np.array(secs)[:, 2::3]
    spread = np.std(first - second) / 2**0.5 / np.median(alone)
    hidden = 1 - added[0][1] / added[1][1]
    return [round(np.median(alone)), *cells, f"{hidden:.0%}", f"{spread:.0%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", nargs="+", choices=links.LINKS, default=links.LINKS)
    parser.add_argument("--batch", type=int, default=1280)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        return print(json.dumps(measure(args.job == "sharded", args)))
    command = [sys.executable, Path(__file__).absolute(), *sys.argv[1:], "--job"]
    added = ["the link adds, ms (quartiles)", "with no overlap", "hidden", "workers differ by"]
    rows = [["link", "optimizer", "step with nothing sent, ms", *added]]
    for link in args.links:
        with links.linked(link) as cluster:
            for job in ("sharded", "whole"):
                said = cluster.head.run(*command, job)
                rows.append([link, job, *json.loads(said.splitlines()[-1])])
    return print(report.markdown(rows))


if __name__ == "__main__":
    main()
