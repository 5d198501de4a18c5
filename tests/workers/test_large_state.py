"""A large state stays on the workers' nodes, which save and restore their own shards."""

import os
from pathlib import Path

import models
import oracle
import pytest
import ray
from faults import Faults
from sharding import LARGE

import raydist
from raydist.checkpoint import arrays
from raydist.errors import WorkerLostError

SHARDED = raydist.Config(shard_optimizer=True)


def assert_matches_keras(trainer):
    oracle.assert_weights(trainer.variables(), oracle.expected("large").weights)


@pytest.mark.core
def test_it_passes_the_driver_by_and_opens_on_any_workers(
    make_trainer, monkeypatch, warnings_logged
):
    """The driver reads no large piece while it trains, resumes and evaluates."""

    def small_only(blocks):
        def checked(piece):
            assert piece.size < 1000
            return blocks(piece)

        return checked

    def train(workers, steps, **options):
        trainer = make_trainer(LARGE.model_fn, workers, **options)
        return trainer, Path(trainer.train(LARGE.input(), max_steps=steps).checkpoint.path)

    with monkeypatch.context() as patched:
        patched.setattr(arrays.Piece, "blocks", small_only(arrays.Piece.blocks))
        _, folder = train(3, 7, config=SHARDED)
        sizes = [each.stat().st_size for each in folder.glob("shard-*")]
        assert sizes == [pytest.approx(200_000 * 16 * 4, rel=0.01)] * 3
        trainer, _ = train(2, 12)
        scores = trainer.evaluate(LARGE.input())
    assert make_trainer(LARGE.model_fn).evaluate(LARGE.input()) == oracle.close(scores)
    assert_matches_keras(train(0, models.STEPS)[0])
    assert warnings_logged() == []


def test_a_corrupt_shard_is_named_and_the_newest_whole_checkpoint_used(
    make_trainer, warnings_logged
):
    def spoil(result):
        (shard,) = Path(result.checkpoint.path).glob("shard-1-*")
        with shard.open("r+b") as file:
            file.seek(4000)
            file.write(b"spoilt")
        return shard.name

    trainer = make_trainer(LARGE.model_fn, 2, checkpoints=raydist.Checkpoints(every_steps=5))
    first = spoil(trainer.train(LARGE.input(), max_steps=8))
    assert trainer.evaluate(LARGE.input())["step"] == 5
    second = spoil(trainer.train(LARGE.input(), max_steps=12))
    trainer.close()
    result = trainer.train(LARGE.input(), steps=10)
    assert result.history["step"].to_pylist() == list(range(11, 21))
    assert raydist.Job(trainer._store.location).history["step"].to_pylist() == list(range(1, 21))
    spoil(result)
    assert len(trainer.train(LARGE.input(), max_steps=models.STEPS).history) == 5
    assert_matches_keras(trainer)
    for name, warning in zip((first, second), warnings_logged(), strict=False):
        assert f"{name} has 'table/embeddings' with a checksum that doesn't match" in warning


def lose_snapshot(context):
    """As if the workers' nodes had died. `benchmarks/soak.py` kills real ones."""
    context.wait_for_saves()
    values = context._checkpointer.latest.state.by_key().values()
    unreadable = ray.remote(num_cpus=0, max_retries=0)(lambda: os._exit(1)).remote()
    for piece in (piece for each in values for piece in getattr(each, "pieces", ())):
        vars(piece.location)["copies"] = (("gone", unreadable),)
    raise WorkerLostError("the nodes have died")


def test_a_lost_snapshot_falls_back_to_the_start_and_then_to_a_checkpoint(
    make_trainer, warnings_logged
):
    faults = Faults({3: lose_snapshot, 13: lose_snapshot})
    trainer = make_trainer(LARGE.model_fn, 2, checkpoints=raydist.Checkpoints(every_steps=10))
    result = trainer.train(LARGE.input(), max_steps=models.STEPS, hooks=[faults])
    assert faults.seen == result.history["step"].to_pylist() == list(range(1, 21))
    assert_matches_keras(trainer)
    steps = [each.split(":")[0].split()[-1] for each in warnings_logged() if "goes back" in each]
    assert steps == ["0", "10"]
