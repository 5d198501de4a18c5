"""Keras on JAX, jitted steps over sharded batches, with Gloo. It has an environment of its own."""

import functools
import itertools
import os

import numpy as np
import peer
import work


def worker(args):
    os.environ["KERAS_BACKEND"] = "jax"
    import jax

    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{args.ports[0]}"
    jax.distributed.initialize(
        address,
        work.WORKERS,
        args.rank,
        # Otherwise it asks the clouds' metadata addresses.
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    import keras

    model, optimizer = work.build(keras, args.model), work.optimizer(keras.optimizers, args.model)
    optimizer.build(model.trainable_variables)
    loss_fn = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def forward(weights, x, y):
        logits = model.stateless_call(weights, [], x, training=True)[0]
        return loss_fn(y, logits), logits

    def step(state, batch):
        weights, slots, (losses, right) = state
        (loss, logits), grads = jax.value_and_grad(forward, has_aux=True)(weights, *batch)
        sums = losses + loss, right + (logits.argmax(1) == batch[1]).sum()
        return (*optimizer.stateless_apply(slots, grads, weights), sums), None

    @functools.partial(jax.jit, donate_argnums=0)
    def run(state, *batches):
        if len(batches[0]) == 1:
            return step(state, [each[0] for each in batches])[0]
        return jax.lax.scan(step, state, batches)[0]

    mesh = jax.sharding.Mesh(jax.devices(), ["rows"])
    whole, by_rows = (jax.NamedSharding(mesh, jax.P(*axes)) for axes in ((), (None, "rows")))
    values = [[v.numpy() for v in each.variables] for each in (model, optimizer)]
    state = jax.tree.map(
        functools.partial(jax.make_array_from_process_local_data, whole),
        (*values, (np.float32(0), np.int32(0))),
    )
    plan = work.PLANS[args.model]
    clock, steps = work.Clock(plan), plan.warm + plan.timed
    batches = peer.batches(args.data, args.rank, work.WORKERS)
    # Inside a loop, XLA's convolutions are several times slower.
    length = 1 if args.model == "cnn" else plan.per_execution
    for done in range(length, steps + 1, length):
        stacked = map(np.stack, zip(*itertools.islice(batches, length), strict=True))
        state = run(state, *(jax.make_array_from_process_local_data(by_rows, x) for x in stacked))
        if done in (length, plan.warm, steps):
            jax.block_until_ready(state)
            clock.mark(done)
    if args.rank == 0:
        clock.write(args.scratch, float(state[2][0]) / steps, memory_mb=work.memory_mb())


if __name__ == "__main__":
    peer.on_each_rank(worker)
