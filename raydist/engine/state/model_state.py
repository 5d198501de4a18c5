"""The values that one worker's variables hold: taking them out, and putting them back."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

import keras
import numpy as np

from raydist.checkpoint import arrays, warm
from raydist.checkpoint.arrays import StateValue
from raydist.checkpoint.state import Checksums, ReplicaValues, State, StateUpdate, StateValues
from raydist.engine.comm import copies
from raydist.engine.compat import tf_compat
from raydist.engine.model import build, settings, variables
from raydist.engine.model.built import BuiltModel
from raydist.engine.model.variables import WEIGHTS, StateDict
from raydist.engine.sharding import variable as sharding
from raydist.engine.state import optimizers
from raydist.engine.state.attribute_state import AttributeState
from raydist.engine.state.pieces import PieceReader
from raydist.engine.types import Array, Variable
from raydist.messages import NamedVariable


class ModelState:
    """The state of one worker's model, by way of `Variables.state_dict` and `load_state_dict`.

    Nothing here is a collective, so any worker may be asked alone. It asks the others for what it
    lacks of a sharded variable.
    """

    def __init__(self, built: BuiltModel) -> None:
        self._built = built
        self._replicas = built.replicas
        self._variables = built.variables
        self._set_aside: list[StateDict] = []
        self.pieces = PieceReader(built.variables, built.replicas)
        resolved = built.resolved
        self.about = variables.about(resolved, built.variables)
        if resolved.has_own_step(training=True):
            self.about["element"] = build.describe_inputs(built.example.sized, with_rows=True)
        # Until they change, `model_fn` decides these, and checkpoints leave them out.
        extras = [] if resolved.follows_keras else built.variables.keys("extra")
        extras = [key for key in extras if _name(key) not in resolved.reached.seeds]
        extras = [key for key in extras if key not in self.pieces.sharded]
        self._first_extras = built.variables.state_dict(extras)
        self.attributes = AttributeState(built)
        self.named = self._named_variables()

    def state_dict(self, keys: Sequence[str] | None = None) -> dict[str, ReplicaValues]:
        """Returns each local replica's copy of these variables, by default of the replica-local ones.

        Of a sharded variable, the chief returns the whole, and the other workers no copy.
        """
        wanted = self._variables.local if keys is None else keys
        return {key: self._copies(key) for key in wanted}

    def load_state_dict(self, values: Mapping[str, StateValue | ReplicaValues]) -> None:
        """Sets variables by key, each to the job's value or to each replica's own copy."""
        for key, value in values.items():
            if isinstance(value, ReplicaValues):
                self._variables.load_copies([(key, value.values)], self._replicas)
            else:
                self._variables.load_state_dict({key: value})

    def snapshot(self, most_bytes: float) -> State:
        """With the first local replica's copy of every variable.

        A sharded one is only described, and so are most others if the state has more bytes than this.
        """
        found = self._variables
        extras = found.state_dict(self._first_extras)
        same = {key for key in extras if np.array_equal(self._first_extras[key], extras[key])}
        keys = [key for key in found.by_key if key not in same]
        # Of a variable whose shape is open, only reading tells the size.
        sized = [key for key in keys if found.by_key[key].shape.is_fully_defined()]
        lazy = {key: self.pieces.lazy(key) for key in sized}
        is_large = sum(each.nbytes for each in lazy.values()) > most_bytes
        left = {key for key in sized if is_large and lazy[key].shape and key not in found.local}
        left |= self.pieces.sharded.keys()
        groups: dict[str, StateValues] = {group: {} for group in found.groups}
        for key in keys:
            value = lazy[key] if key in left else found.state_dict([key])[key]
            groups[key.partition(":")[0]][_name(key)] = value
        averages = {_name(key): _name(average) for key, average in found.averages().items()}
        return State(groups, averages, self.about | self.attributes.about(), found.names)

    def restore(self, state: State) -> list[str]:
        """Returns what the user should know about changes to `model_fn` that are honoured."""
        found, notes = self._variables, []
        self.load_weights(state)
        variables.check_same_trainable(found, state.about["trainable"], self.about["trainable"])
        variables.check_same_optimizers(self.about, state.about)
        self.load_state_dict(found.matched_slots(state))
        self.attributes.restore(state.about)
        rates = state.about["learning_rates"], self.about["learning_rates"]
        for name, old, new in zip(found.rates, *rates, strict=True):
            # Callbacks may have changed a live model's rate already, so the driver sets that one.
            rate = self.named[name]
            if rate and None not in (old, new) and old != new and not self._built.resolved.is_live:
                self.load_state_dict({rate.key: new})
                notes.append(
                    f"model_fn's learning rate was {old:g} and is now {new:g}, which applies from here"
                )
        if found.differs("metrics", state):
            self._built.metrics.reset()
            return [*notes, "the model's metrics have changed, so they start again from here"]
        self.load_state_dict(found.matched(state, "metrics"))
        stored = zip(found.local, state.groups["replicas"].values(), strict=False)
        found.load_copies(stored, self._replicas)
        return notes

    def setting_keys(self) -> dict[str, str]:
        """Returns the key of each variable that holds a setting, by the setting's name."""
        keys = {id(variable): key for key, variable in self._variables.by_key.items()}
        behind = settings.variables_behind(self._variables)
        return {name: keys[id(variable)] for name, variable in behind.items()}

    def load_weights(
        self, state: State, slots: Literal["none", "averages", "all"] = "none"
    ) -> None:
        found = self._variables
        before = self.checksums()[0] if slots == "all" else {}
        self.load_state_dict(self._weights_of(state))
        if slots == "all":
            stored = found.matched(state, "optimizer").items()
            self.load_state_dict({k: x for k, x in stored if k not in self.pieces.sharded})
            # A shard is this worker's own, and may have begun as a copy of its former weights.
            if self.pieces.sharded and self.checksums()[0] != before:
                self._start_slots(lambda slot: bool(sharding.of(slot)))
            for sharded in self.pieces.sharded.values():
                sharded.was_set = False
        elif slots == "averages":
            slots_stored = zip(
                found.keys("optimizer"), state.groups["optimizer"].values(), strict=True
            )
            averages = set(found.averages().values())
            self.load_state_dict({key: array for key, array in slots_stored if key in averages})

    def begin_evaluation(self, state: State | None, uses_averages: bool) -> None:
        """Swaps in the weights of `state`, or else maybe the moving averages of the live ones."""
        found = self._variables
        if state:
            weights = self._weights_of(state)
        else:
            averages = found.averages() if uses_averages else {}
            weights = {key: self._value(average) for key, average in averages.items()}
        # A step may write to a variable even when it isn't training.
        loose = [key for key in found.keys(*WEIGHTS) if not _is_trained(found.by_key[key])]
        loose += found.keys("extra")
        loose = [key for key in loose if key not in self.pieces.sharded]
        keys = dict.fromkeys([*weights, *loose, *found.local])
        self._set_aside = [found.state_dict(keys, index) for index in range(self._replicas.local)]
        self.load_state_dict(weights)

    def end_evaluation(self) -> None:
        """Puts back all that training had."""
        for index, values in enumerate(self._set_aside):
            self._variables.load_state_dict(values, index)
        self._set_aside = []

    def checksums(self) -> tuple[Checksums, Checksums]:
        """Of each copy of each mirrored variable: of those that training keeps alike, and the rest."""
        found = self._variables
        kept = set(map(id, [*self._built.trained, *found.groups["optimizer"].values()]))
        kept.update(map(id, self._built.resolved.learned()))
        alike: Checksums = {}
        loose: Checksums = {}
        for key, variable in found.by_key.items():
            if key not in found.local and key not in self.pieces.sharded:
                sums = tuple(map(arrays.checksum, map(tf_compat.peek, copies.all_of(variable))))
                (alike if id(variable) in kept else loose)[key] = sums
        return alike, loose

    def restart_optimizers(self, before: Checksums) -> None:
        """If a fresh job's weights have changed since the checksums `before`, as by a warm start.

        A slot that has changed too was set by the user, and stays.
        """
        now = self.checksums()[0]
        by_key = self._variables.by_key
        changed = {id(by_key[key]) for key in now if now[key] != before[key]}
        kept = changed | {
            id(each.variable) for each in self.pieces.sharded.values() if each.was_set
        }
        if changed:
            self._start_slots(lambda slot: id(slot) not in kept)

    def _start_slots(self, is_wanted: Callable[[Variable], bool]) -> None:
        for optimizer in self._variables.rates.values():
            if any(map(is_wanted, optimizer.variables)):
                for slot, value in optimizers.initial_slots(self._built, optimizer):
                    if is_wanted(slot):
                        copies.set_total(slot, value, self._replicas.rank)

    @contextlib.contextmanager
    def showing_whole(self, deferred: StateUpdate) -> Iterator[None]:
        """Shows users' code each sharded variable whole. What it writes only goes into `deferred`.

        The shards stay as they are, since other workers' code may be reading them meanwhile.
        """
        with contextlib.ExitStack() as stack:
            for key, storage in self.pieces.sharded.items():
                fetch = functools.partial(np.asarray, self.pieces.lazy(key, readable=True))
                on_change = functools.partial(deferred.__setitem__, key)
                stack.enter_context(storage.lent(fetch, on_change))
            yield

    def warm_start_targets(self) -> dict[str, warm.Wanted]:
        """What a warm start has to know of the weights."""
        from raydist.engine.state import import_weights

        aliases = import_weights.keras_names(self._built.resolved, self._variables)
        return {
            name: warm.Wanted(f"{group}:{name}", tuple(weight.shape), aliases.get(name, ()))
            for group in WEIGHTS
            for name, weight in self._variables.groups[group].items()
        }

    def learning_rates(self) -> dict[str, Array]:
        """Returns each optimizer's learning rate, which may come from a schedule, by its name."""
        with copies.alone(self._built.all_variables, 0):
            rates = self._variables.rates.items()
            return {name: np.asarray(optimizer.learning_rate) for name, optimizer in rates}

    def _named_variables(self) -> dict[str, NamedVariable | None]:
        found = self._variables
        keys = {id(variable): key for key, variable in found.by_key.items()}
        rates = {name: variables.rate_variable(each) for name, each in found.rates.items()}

        def described(variable: Variable) -> NamedVariable:
            dtype = np.dtype(copies.backing(variable).dtype.as_numpy_dtype)
            return NamedVariable(keys[id(variable)], dtype, tuple(variable.shape))

        named = rates | {name: each for name, each in found.aliases.items() if name not in rates}
        return {name: None if each is None else described(each) for name, each in named.items()}

    def _weights_of(self, state: State) -> StateValues:
        variables.check_same_vocabularies(self.about["vocabularies"], state.about)
        extras = {**self._first_extras, **self._variables.matched_extras(state)}
        return self._variables.matched(state, *WEIGHTS) | extras

    def _value(self, key: str) -> StateValue:
        if key in self.pieces.sharded:
            return self.pieces.lazy(key, readable=True)
        return self._variables.state_dict([key])[key]

    def _copies(self, key: str) -> ReplicaValues:
        variable = self._variables.by_key[key]
        aggregation = copies.aggregation(variable) if key in self._variables.local else "none"
        if key not in self.pieces.sharded:
            values = np.stack(list(map(tf_compat.to_host, copies.all_of(variable))))
        elif self._replicas.rank:
            values = np.empty((0, *variable.shape), self._value(key).dtype)
        else:
            values = np.asarray(self._value(key))[None]
        return ReplicaValues(aggregation, values)


def _name(key: str) -> str:
    return key.partition(":")[2]


def _is_trained(weight: Variable) -> bool:
    return isinstance(weight, keras.Variable) and weight.trainable
