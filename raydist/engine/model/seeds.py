"""A model's seed generators. They move on as in Keras, and checkpoints hold them."""

from contextlib import AbstractContextManager

import keras

from raydist.engine.compat import keras_compat
from raydist.engine.model.resolved import ResolvedSpec, unique


class Seeds:
    """The seed generators of a model's layers, and the global one behind `seed=None`.

    Make it in the strategy's scope.

    Attributes:
        names: The same on all workers, by the id of each state.
    """

    def __init__(self, resolved: ResolvedSpec) -> None:
        self.generator = keras_compat.global_seed_generator()
        if not resolved.is_live:
            resolved.reached.seeds.setdefault("seed_generator", self.generator.state)
        self.names = {id(state): name for name, state in resolved.reached.seeds.items()}
        found = [g for layer in resolved.layers for g in keras_compat.own_seed_generators(layer)]
        found += [g for g in resolved.state.values() if isinstance(g, keras.random.SeedGenerator)]
        reached = resolved.reached.seeds.values()
        self.states = unique([*(each.state for each in [self.generator, *found]), *reached])

    def in_use(self) -> AbstractContextManager[None]:
        """Makes the job's global generator that of the thread in which a replica is traced."""
        return keras_compat.using_global_seed_generator(self.generator)
