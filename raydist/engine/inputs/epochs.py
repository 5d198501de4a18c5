"""Builds an `input_fn`'s dataset as it would be in any given epoch of a single process.

A single process calls the function once, and the dataset's random state advances with each pass.
That state can't be stored. So here the function is called anew for each epoch, always with the same
seeds, and only the draws that a new pass would change get a seed derived from the epoch.
"""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.compat import keras_compat, random_compat, tf_compat, tf_data_compat
from raydist.engine.compat.tf_data_compat import RecordedStages, SeedPair, SeedRequest
from raydist.engine.inputs import generators, inspection
from raydist.engine.inputs.caches import Caches
from raydist.engine.types import Dataset, Function
from raydist.errors import ConfigError, InputError
from raydist.messages import InputFn

_MAX_SEED = 2**31 - 1
# The names that Keras and TensorFlow give a generator's variable.
_KERAS_STATE = "seed_generator_state"
_TF_STATE = "StateVar"


class EpochDatasets:
    """Builds the dataset of one `input_fn` for any epoch, in any order.

    Attributes:
        is_unsteady: Whether a call of the function gave other source rows than the call before.
    """

    def __init__(self, source: InputFn) -> None:
        self._source = source
        # A generator from outside the function would advance with each call.
        outside = generators.reachable_from([source.fn, source.params])
        self._outside = {id(rng): (rng, generators.get_state(rng)) for rng in outside}
        # The stages that run only once, by their index among those made. `_build` finds them.
        self._once: set[int] = set()
        self._checksums: dict[int, int] = {}
        self.is_unsteady = False

    def dataset(
        self, epoch: int, context: tf.distribute.InputContext, caches: Caches | None = None
    ) -> Dataset:
        """Returns an epoch's dataset. With `caches`, it reuses the rows cached by earlier calls."""
        source = self._source
        attached = caches.attached if caches else _unattached
        if epoch == source.reseeded_epoch:
            seed = _seed_of(source.seed, epoch)
            with (
                generators.seeded(seed),
                tf_compat.seeded(seed),
                attached(in_memory=False),
                tf.device("CPU:0"),
            ):
                return _call(source.fn, source.params, context)
        first = _seed_of(source.seed, 0)
        this_epoch = _seed_of(source.seed, epoch)
        with attached():
            dataset, made, varied = self._build(first, this_epoch, context)
        if varied & self._once:
            if caches:
                caches.forget_memory()
            with attached():
                dataset, made, _ = self._build(first, this_epoch, context)
        drawing = _drawn_from([stage for at, stage in enumerate(made) if at not in self._once])
        if caches and drawing:
            before = _drawn_from([made[at] for at in self._once])
            # A generator that is used on both sides of a cache would give other draws once the cache
            # is full, and after a restart it is empty.
            if set(map(id, before)) & set(map(id, drawing)):
                caches.forget_memory()
        for generator in drawing:
            if id(generator) in self._outside:
                generators.set_state(*self._outside[id(generator)])
            # A Keras layer's counter starts afresh even if the search did not find the layer.
            if epoch or _KERAS_STATE in getattr(generator, "name", ""):
                generators.reseed(generator, this_epoch if epoch else 0)
        tensors = (each for stage in made for each in tf_data_compat.source_tensors(stage))
        checksum = inspection.first_rows_checksum(tensors)
        self.is_unsteady |= self._checksums.get(context.input_pipeline_id, checksum) != checksum
        self._checksums[context.input_pipeline_id] = checksum
        return dataset

    def _build(
        self, first: int, this_epoch: int, context: tf.distribute.InputContext
    ) -> tuple[Dataset, list[Dataset], set[int]]:
        """Calls the `input_fn` with fixed seeds.

        Returns the dataset, all stages made, and the indices of those that got the epoch's seed.
        """
        varied: set[int] = set()
        # Made here, since a `tf.function` that is traced again may make no variable.
        with tf.device("CPU:0"):
            generator = keras.random.SeedGenerator(first, name="seed_generator")
        with (
            self._rewinding(),
            generators.seeded(first),
            random_compat.seeded_entropy(first),
            keras_compat.fresh_globals(),
            keras_compat.using_global_seed_generator(generator),
            tf_compat.seeded(first),
            tf_data_compat.choosing_seeds(self._seed_chooser(first, this_epoch, varied)) as stages,
            tf.device("CPU:0"),
        ):
            dataset = _call(self._source.fn, self._source.params, context)
            # The function may have replaced the global generator, by `set_random_seed`.
            tf_data_compat.keep_alive(dataset, generator, keras_compat.global_seed_generator())
        self._once = _run_once(dataset, stages)
        return dataset, stages.made, varied

    def _seed_chooser(
        self, first: int, this_epoch: int, varied: set[int]
    ) -> Callable[[SeedRequest], SeedPair]:
        """Returns the function that seeds each random op.

        That function adds to `varied` the index of each stage that it gives the epoch's seed.
        """
        op_seeds = random.Random(this_epoch)
        global_seed = self._source.global_seed
        is_seeded_outside = global_seed not in (None, tf_compat.NO_GLOBAL_SEED)

        def choose(draw: SeedRequest) -> SeedPair:
            outer, inner = draw.seeds
            is_seeded_inside = tf_compat.global_seed() != first
            # An op in a function starts again with each pass, so any seed of the user's fixes it.
            is_unseeded = not (draw.has_seed or is_seeded_inside or is_seeded_outside)
            varies = is_unseeded if draw.in_function else draw.reshuffles
            keeps_seed = draw.has_seed or tf.inside_function()
            fresh = inner if keeps_seed else op_seeds.randint(0, _MAX_SEED)
            if varies and draw.stage not in self._once:
                varied.add(draw.stage)
                return this_epoch, fresh
            if draw.has_seed and not is_seeded_inside and global_seed is not None:
                # TensorFlow takes two zeros for no seed at all.
                is_seed = global_seed or tf.is_tensor(inner) or inner
                return global_seed, inner if is_seed else _MAX_SEED
            return outer, inner

        return choose

    @contextlib.contextmanager
    def _rewinding(self) -> Iterator[None]:
        """Resets the generators from outside the function to their first states, for a while.

        They get their current states back afterwards, since another input may be drawing from them.
        """
        with contextlib.ExitStack() as stack:
            for generator, state in self._outside.values():
                stack.callback(generators.set_state, generator, generators.get_state(generator))
                generators.set_state(generator, state)
            yield


def first_epoch(source: InputFn) -> Dataset:
    """Returns the dataset of epoch 0, as a single process would see it."""
    return EpochDatasets(source).dataset(0, tf.distribute.InputContext())


def _unattached(*, in_memory: bool = True) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def _seed_of(seed: int, epoch: int) -> int:
    return int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0] >> 1)


def _run_once(dataset: Dataset, stages: RecordedStages) -> set[int]:
    """Returns the indices of the stages that a single process would run only once.

    These are the stages before a cache, and those that only the `input_fn` itself has read.
    """
    returned = tf_data_compat.upstream([dataset])
    cached = tf_data_compat.upstream(filter(tf_data_compat.is_cache, returned.values()))
    caches = filter(tf_data_compat.is_cache, stages.made)
    aside = tf_data_compat.upstream([*caches, *stages.consumed])
    once = cached.keys() | (aside.keys() - returned.keys())
    return {at for at, stage in enumerate(stages.made) if id(stage) in once}


def _drawn_from(stages: list[Dataset]) -> list[generators.Generator]:
    """Returns the generators that these stages draw from while they run."""
    found = []
    for variables, functions in map(tf_data_compat.used_by, stages):
        found += [v for v in variables if _KERAS_STATE in v.name or _TF_STATE in v.name]
        found += generators.reachable_from(functions)
    return list({id(rng): rng for rng in found}.values())


def _call(input_fn: Function, params: object, context: tf.distribute.InputContext) -> Dataset:
    """Calls the `input_fn` with the arguments that it takes, and checks that it returns a dataset."""
    signature = inspect.signature(input_fn)
    given = {"context": context} | ({} if params is None else {"params": params})
    passed = {name: value for name, value in given.items() if name in signature.parameters}
    try:
        signature.bind(**passed)
    except TypeError as error:
        raise ConfigError(
            f"The input_fn can't be called: {error}. It may take `context`, and `params` if the "
            "Trainer was given them."
        ) from None
    dataset = input_fn(**passed)
    if not isinstance(dataset, tf.data.Dataset):
        raise InputError(
            f"The input_fn must return one tf.data.Dataset, this worker's pipeline; got a "
            f"{type(dataset).__name__}. raydist distributes it."
        )
    return dataset
