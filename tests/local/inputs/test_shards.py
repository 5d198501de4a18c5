"""Batches of nested tensors on their way to the replicas, whatever their parts are."""

import keras
import numpy as np
import probes
import tensorflow as tf
import unchanged
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import ROOT

import raydist
from raydist.data.sharding import Topology
from raydist.engine.inputs.batches import BatchLocation, ElementReader
from raydist.engine.inputs.blocks import BlockReader


def batch_of(rows, edges):
    nodes = tf.reshape(tf.range(2.0 * rows), (rows, 2))
    return {
        "a": nodes,
        "edges": tf.range(edges),
        "lists": tf.ragged.range(tf.range(edges)),
        "name": tf.constant(f"{rows} rows"),
        "sparse": tf.sparse.from_dense(nodes),
    }


def as_list(part):
    part = tf.sparse.to_dense(part) if isinstance(part, tf.SparseTensor) else part
    return part.to_list() if isinstance(part, tf.RaggedTensor) else np.array(part).tolist()


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(1, 7), st.integers(0, 9)), min_size=1, max_size=3),
    st.builds(Topology, *[st.integers(1, 3)] * 2, st.integers(1, 2)),
)
def test_the_replicas_parts_put_together_are_the_batch(sizes, topology):
    batches, reader = [batch_of(*each) for each in sizes], BlockReader()
    reader.begin(batches)
    shards = reader.read().split(topology)
    for step, batch in enumerate(batches):
        found = {name: [] for name in batch}
        for shard in shards:
            elements, slices = ElementReader(shard.schema.nesting), shard.slices
            packed = tf.nest.map_structure(tf.constant, elements.pack(shard, set()))
            for at in zip(*np.nonzero(slices.sizes[step]), strict=True):
                start = slices.starts[step][at]
                span = BatchLocation(
                    slices.elements[step, at[0]], start, start + slices.sizes[step][at]
                )
                own = elements.element(packed, span)
                assert own.pop("name") == batch["name"]
                for name, part in own.items():
                    found[name] += as_list(part)
        assert found == {name: as_list(part) for name, part in batch.items()} | {"name": []}


class Graph(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(1)

    def call(self, inputs):
        nodes, edges, scale = inputs
        sent = tf.gather(nodes, edges[:, 0])
        return self.dense(
            scale * tf.math.unsorted_segment_sum(sent, edges[:, 1], tf.shape(nodes)[0])
        )


def graphs():
    rng = np.random.default_rng(0)
    nodes = rng.normal(size=(3, 12, 2)).astype("float32")
    inputs = nodes, rng.integers(12, size=(3, 20, 2)), np.float32([1, 2, 3])
    return tf.data.Dataset.from_tensor_slices((inputs, nodes[..., :1]))


def compiled_graph():
    model = Graph()
    model.compile("sgd", "mse")
    return model


def test_one_replica_trains_on_parts_of_unequal_length_and_scalars():
    def program(fit):
        model = compiled_graph()
        return model, fit(model, graphs(), epochs=2, verbose=0, shuffle=False)

    unchanged.compare(program, 0)


def test_micro_batches_of_them_end_as_the_whole_batch():
    def program(fit):
        model = compiled_graph()
        return model, fit(model, graphs(), verbose=0, shuffle=False)

    unchanged.compare(program, 0, config=raydist.Config(accumulate=2))


def test_the_manuals_kind_of_source_trains_and_resumes(make_trainer):
    manual = (ROOT / "docs/contributing.md").read_text().partition("### A kind of source")[2]
    exec(manual.split("```")[1].removeprefix("text"), found := {})

    def make(epoch):
        return ((ids[:, None], ids) for ids in np.roll(np.arange(40), epoch).reshape(20, 2))

    for goal in {"steps": 38}, {"epochs": 3}:
        trainer, data = make_trainer(lambda: probes.counter(40)), found["Generated"](make)
        result = trainer.train(raydist.Input(data), **goal)
    assert (len(result.history), probes.counts(trainer)) == (22, [3] * 40)
    assert trainer.evaluate(raydist.Input(data))["rows"] == 40
