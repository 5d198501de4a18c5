"""The values that one worker's variables hold: taking them out, and putting them back."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import keras
import numpy as np

from raydist.checkpoint import arrays, warm
from raydist.checkpoint.arrays import StateValue
from raydist.checkpoint.state import Checksums, ReplicaValues, State, StateValues
from raydist.engine.comm import copies, writes
from raydist.engine.compat import tf_compat
from raydist.engine.model import build, settings, variables
from raydist.engine.model.built import BuiltModel
from raydist.engine.model.variables import WEIGHTS, StateDict
from raydist.engine.sharding import variable as sharding
from raydist.engine.state import optimizers
from raydist.engine.state.attribute_state import AttributeState
from raydist.engine.state.parts import Parts
from raydist.engine.types import Array, Variable
from raydist.errors import ConfigError
from raydist.messages import Write
from raydist.recipe.phases import Settings
from raydist.util import checks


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
        self.load_state_dict = built.variables.load_state_dict
        self.parts = Parts(built.variables, built.replicas)
        resolved = built.resolved
        self.about = variables.about(resolved, built.variables)
        if resolved.has_own_step(training=True):
            self.about["element"] = build.describe_inputs(built.example.sized, with_rows=True)
        # Until they change, `model_fn` decides these, and checkpoints leave them out.
        extras = [] if resolved.follows_keras else built.variables.keys("extra")
        extras = [key for key in extras if _name(key) not in resolved.reached.seeds]
        extras = [key for key in extras if key not in self.parts.sharded]
        self._first_extras = built.variables.state_dict(extras)
        self.attributes = AttributeState(built)

    def state_dict(self, keys: Sequence[str] | None = None) -> list[ReplicaValues]:
        """Each local replica's value of these variables, by default of the replica-local ones."""
        found = self._variables
        wanted = found.local if keys is None else keys
        return [self._replica_values(key, key) for key in wanted]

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
        described = {key: self.parts.described(key) for key in sized}
        is_large = sum(each.nbytes for each in described.values()) > most_bytes
        left = {k for k in sized if is_large and described[k].shape and k not in found.local}
        left |= self.parts.sharded.keys()
        groups: dict[str, StateValues] = {group: {} for group in found.groups}
        for key in keys:
            value = described[key] if key in left else found.state_dict([key])[key]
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
            # Callbacks may have changed a live model's rate already, so `assign_settings` does that.
            if None not in (old, new) and old != new and not self._built.resolved.is_live:
                self.set(name, new)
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

    def assign_settings(self, edited: Settings) -> None:
        """Gives the script's new values to the variables that a checkpoint has just overwritten."""
        for name, variable in settings.variables_behind(self._variables).items():
            if name in edited:
                copies.set_total(variable, float(edited[name]), self._replicas.rank)

    def load_weights(
        self, state: State, slots: Literal["none", "averages", "all"] = "none"
    ) -> None:
        found = self._variables
        before = self.checksums()[0] if slots == "all" else {}
        self.load_state_dict(self._weights_of(state))
        if slots == "all":
            stored = found.matched(state, "optimizer").items()
            self.load_state_dict({k: x for k, x in stored if k not in self.parts.sharded})
            # A shard is this worker's own, and may have begun as a copy of its former weights.
            if self.parts.sharded and self.checksums()[0] != before:
                self._start_slots(lambda slot: bool(sharding.of(slot)))
            for sharded in self.parts.sharded.values():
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
        loose = [key for key in loose if key not in self.parts.sharded]
        keys = dict.fromkeys([*weights, *loose, *found.local])
        self._set_aside = [found.state_dict(keys, index) for index in range(self._replicas.local)]
        self.load_state_dict(weights)

    def end_evaluation(self) -> None:
        """Puts back all that training had."""
        for index, values in enumerate(self._set_aside):
            self.load_state_dict(values, index)
        self._set_aside = []

    def checksums(self) -> tuple[Checksums, Checksums]:
        """Of each copy of each mirrored variable: of those that training keeps alike, and the rest."""
        found = self._variables
        kept = set(map(id, [*self._built.trained, *found.groups["optimizer"].values()]))
        kept.update(map(id, self._built.resolved.learned()))
        alike: Checksums = {}
        loose: Checksums = {}
        for key, variable in found.by_key.items():
            if key not in found.local and key not in self.parts.sharded:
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
        kept = changed | {id(each.variable) for each in self.parts.sharded.values() if each.was_set}
        if changed:
            self._start_slots(lambda slot: id(slot) not in kept)

    def _start_slots(self, is_wanted: Callable[[Variable], bool]) -> None:
        for optimizer in self._variables.rates.values():
            if any(map(is_wanted, optimizer.variables)):
                for slot, value in optimizers.initial_slots(self._built, optimizer):
                    if is_wanted(slot):
                        copies.set_total(slot, value, self._replicas.rank)

    @contextlib.contextmanager
    def lending(self, written: list[Write]) -> Iterator[None]:
        """Users' code sees sharded variables whole. What it writes to them is only added to the list.

        Other workers' code may be reading this worker's shards meanwhile.
        """
        with contextlib.ExitStack() as stack:
            for key, sharded in self.parts.sharded.items():

                def note(value: Array, key: str = key) -> None:
                    written.append(Write(key, "assign", value, is_pending=True))

                fetch = functools.partial(np.asarray, self.parts.live(key))
                stack.enter_context(sharded.lent(fetch, note))
            yield

    def repeat(self, written: Sequence[Write]) -> None:
        for write in written:
            writes.repeat(self._variables.by_key[write.key], write, self._replicas.rank)

    def warm_start_targets(self) -> dict[str, warm.Wanted]:
        """What a warm start has to know of the weights."""
        from raydist.engine.state import import_weights

        aliases = import_weights.keras_names(self._built.resolved, self._variables)
        return {
            name: warm.Wanted(f"{group}:{name}", tuple(weight.shape), aliases.get(name, ()))
            for group in WEIGHTS
            for name, weight in self._variables.groups[group].items()
        }

    def learning_rates(self) -> dict[str, float]:
        return {name: float(self.get(name).values[0]) for name in self._variables.rates}

    def get(self, name: str) -> ReplicaValues:
        if name in self._variables.rates:
            with copies.alone(self._built.all_variables, 0):
                rate = np.asarray(self._variables.rates[name].learning_rate)
            return ReplicaValues("", name, "none", rate[None])
        key = next(k for k, v in self._variables.by_key.items() if v is self.named(name))
        return self._replica_values(key, f":{name}")

    def set(self, name: str, value: object) -> None:
        copies.set_total(*self.checked(name, value), self._replicas.rank)

    def named(self, name: str) -> Variable:
        """The variable that a hook means."""
        rates, aliases = self._variables.rates, self._variables.aliases
        if name in rates:
            if (variable := variables.rate_variable(rates[name])) is None:
                raise ConfigError(
                    f"{name} follows a schedule, so it can't be set. Give the optimizer a number."
                )
            return variable
        if name not in aliases:
            known = [*rates, *aliases]
            raise ConfigError(
                f"There is no variable {name!r}, only {checks.listed(known)}.{checks.suggest(name, known)}"
            )
        return aliases[name]

    def checked(self, name: str, value: object) -> tuple[Variable, Array]:
        variable = self.named(name)
        array = np.asarray(value)
        dtype = copies.backing(variable).dtype
        kind = dtype.as_numpy_dtype
        fits = array.dtype.kind in "biuf" and array.shape == tuple(variable.shape)
        is_exact = fits and (dtype.is_floating or (array == array.astype(kind)).all())
        if not is_exact:
            raise ConfigError(
                f"{name} is {variables.described(variable)}, so it can't be set to {value!r:.80}."
            )
        return variable, array.astype(kind)

    def _weights_of(self, state: State) -> StateValues:
        variables.check_same_vocabularies(self.about["vocabularies"], state.about)
        extras = {**self._first_extras, **self._variables.matched_extras(state)}
        return self._variables.matched(state, *WEIGHTS) | extras

    def _value(self, key: str) -> StateValue:
        is_sharded = key in self.parts.sharded
        return self.parts.live(key) if is_sharded else self._variables.state_dict([key])[key]

    def _replica_values(self, key: str, shown_as: str) -> ReplicaValues:
        """Of a sharded variable, the chief gives the whole and the others nothing."""
        (group, _, name) = shown_as.partition(":")
        variable = self._variables.by_key[key]
        how = copies.aggregation(variable) if key in self._variables.local else "none"
        if key not in self.parts.sharded:
            values = np.stack(list(map(tf_compat.to_host, copies.all_of(variable))))
        elif self._replicas.rank:
            values = np.empty((0, *variable.shape), self.parts.described(key).dtype)
        else:
            values = np.asarray(self.parts.live(key))[None]
        return ReplicaValues(group, name, how, values)


def _name(key: str) -> str:
    return key.partition(":")[2]


def _is_trained(weight: Variable) -> bool:
    return isinstance(weight, keras.Variable) and weight.trainable
