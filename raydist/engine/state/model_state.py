"""The values that one worker's variables hold: taking them out, and putting them back."""

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from raydist import checks
from raydist.checkpoint import warm
from raydist.checkpoint.state import Arrays, ReplicaValues, State
from raydist.engine.comm import writes
from raydist.engine.comm.replicas import aggregation, backing
from raydist.engine.compat import keras_compat
from raydist.engine.model import variables
from raydist.engine.model.built import BuiltModel
from raydist.engine.state import optimizers
from raydist.errors import ConfigError
from raydist.messages import Write


class ModelState:
    """Nothing here is a collective, so any worker may be asked alone."""

    def __init__(self, network: BuiltModel) -> None:
        self._net = network
        self._replicas = network.replicas
        self._own = network.variables
        self._set_aside: list[tuple[Any, list[Any]]] = []
        self.about = variables.about(network.program, self._own)

    def snapshot(self) -> State:
        """With the first local replica's copy of every variable."""
        groups = {
            group: dict(
                zip(named, map(np.asarray, self._replicas.read(named.values())), strict=True)
            )
            for group, named in self._own.groups.items()
        }
        return State(groups, self._own.average_names(), self.about)

    def state_dict(self, keys: Sequence[str] | None = None) -> list[ReplicaValues]:
        """Each local replica's value of these variables, by default of the replica-local ones."""
        own = self._own
        return [
            ReplicaValues(
                key.partition(":")[0],
                key.partition(":")[2],
                aggregation(own.local[key]) if key in own.local else "none",
                np.stack(self._each_copy(own.by_key[key])),
            )
            for key in (own.local if keys is None else keys)
        ]

    def load_state_dict(self, values: Arrays) -> None:
        own = self._own.by_key
        self.assign(
            (own[key], np.asarray(each).astype(backing(own[key]).dtype.as_numpy_dtype))
            for key, each in values.items()
        )

    def checksums(self) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
        """Of each copy of each mirrored variable: of those that training keeps alike, and the rest."""
        own = self._own
        kept = set(map(id, [*self._net.trained, *own.groups["optimizer"].values()]))
        for layer in self._net.program.layers:
            is_norm = isinstance(layer, keras.layers.BatchNormalization)
            kept.update(
                map(id, layer.weights if is_norm else keras_compat.own_learnable_weights(layer))
            )
        alike: dict[str, tuple[int, ...]] = {}
        loose: dict[str, tuple[int, ...]] = {}
        for key, variable in own.by_key.items():
            if key not in own.local:
                sums = tuple(map(_checksum, self._each_copy(variable)))
                (alike if id(variable) in kept else loose)[key] = sums
        return alike, loose

    def restart_optimizers(self, before: dict[str, tuple[int, ...]]) -> None:
        """If a fresh job's weights have changed since the checksums `before`, as by a warm start.

        A slot that has changed too was set by the user, and stays.
        """
        now, by_key = self.checksums()[0], self._own.by_key
        changed = {id(by_key[key]) for key in now if now[key] != before[key]}
        for optimizer in self._net.program.optimizers.values() if changed else ():
            found = optimizers.first_states(self._net, optimizer)
            self.assign((slot, value) for slot, value in found if id(slot) not in changed)

    def restore(self, state: State) -> list[str]:
        """Returns what the user should know about changes to `model_fn` that are honoured."""
        own, notes = self._own, []
        self.assign(self._weights_of(state))
        variables.check_same_trainable(own, state.about["trainable"])
        variables.check_same_optimizers(self.about, state.about)
        self.assign(own.matched("optimizer", state.groups["optimizer"]))
        rates = zip(
            own.rates.values(),
            state.about["learning_rates"],
            self.about["learning_rates"],
            strict=True,
        )
        for optimizer, old, new in rates:
            if None not in (old, new) and old != new:
                self.assign([(variables.rate_variable(optimizer), new)])
                notes.append(
                    f"model_fn's learning rate was {old:g} and is now {new:g}, which applies from here"
                )
        if own.differs("metrics", state.groups["metrics"]):
            self._net.metrics.reset()
            return [*notes, "the model's metrics have changed, so they start again from here"]
        self.assign(own.matched("metrics", state.groups["metrics"]))
        self.restore_copies(state)
        return notes

    def restore_copies(self, state: State) -> None:
        """On as many replicas as before, each gets its own value back, and so the same bits follow."""
        replicas, stored = self._replicas, state.groups["replicas"].values()
        for variable, values in zip(self._own.local.values(), stored, strict=False):
            if values.shape == (replicas.count, *variable.shape):
                for index in range(replicas.local):
                    replicas.copy(variable, index).assign(values[replicas.first + index])

    def begin_evaluation(self, state: State | None) -> None:
        """Swaps in the weights of `state`, or else the moving averages of the live ones."""
        own = self._own
        pairs = (
            self._weights_of(state)
            if state
            else [(weight, self._replicas.read([average])[0]) for weight, average in own.averages]
        )
        # A step may write to a variable even when it isn't training.
        loose = [
            each for each in own.weights.values() if not each.trainable or not hasattr(each, "path")
        ]
        touched = variables.unique([*(each for each, _ in pairs), *loose, *own.local.values()])
        self._set_aside = [(each, self._each_copy(each)) for each in touched]
        self.assign(pairs)

    def end_evaluation(self) -> None:
        """Puts back all that training had."""
        for variable, values in self._set_aside:
            for index, value in enumerate(values):
                self._replicas.copy(variable, index).assign(value)
        self._set_aside = []

    def assign(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        for variable, value in pairs:
            self._replicas.set_total(variable, value)

    def load_weights(self, state: State, with_averages: bool = False) -> None:
        self.assign(self._weights_of(state))
        if with_averages:
            stored = dict(
                zip(
                    map(id, self._own.groups["optimizer"].values()),
                    state.groups["optimizer"].values(),
                    strict=True,
                )
            )
            self.assign((average, stored[id(average)]) for _, average in self._own.averages)

    def load_chiefs(self, state: State) -> None:
        self.load_weights(state)
        self.assign(self._own.matched("optimizer", state.groups["optimizer"]))

    def repeat(self, some: Sequence[Write]) -> None:
        for write in some:
            writes.repeat(self._replicas, self._own.by_key[write.key], write)

    def set(self, name: str, value: Any) -> None:
        self.assign([self.checked(name, value)])

    def rates(self) -> dict[str, float]:
        return {name: float(self.get(name).values[0]) for name in self._own.rates}

    def wanted(self) -> dict[str, warm.Wanted]:
        """What a warm start has to know of the weights."""
        from raydist.engine.state import import_weights

        aliases = import_weights.keras_names(self._net.program, self._own)
        return {
            name: warm.Wanted(f"{group}:{name}", tuple(each.shape), aliases.get(name, ()))
            for group in ("model", "state")
            for name, each in self._own.groups[group].items()
        }

    def get(self, name: str) -> ReplicaValues:
        if name in self._own.rates:
            with self._replicas.alone(self._net.everything, 0):
                return ReplicaValues(
                    "", name, "none", np.asarray(self._own.rates[name].learning_rate)[None]
                )
        variable = self.named(name)
        how = (
            aggregation(variable)
            if any(variable is each for each in self._own.local.values())
            else "none"
        )
        return ReplicaValues("", name, how, np.stack(self._each_copy(variable)))

    def named(self, name: str) -> Any:
        """The variable that a hook means."""
        own = self._own
        if name in own.rates:
            if (variable := variables.rate_variable(own.rates[name])) is None:
                raise ConfigError(
                    f"{name} follows a schedule, so it can't be set. Give the optimizer a number."
                )
            return variable
        if name not in own.aliases:
            known = [*own.rates, *own.aliases]
            raise ConfigError(
                f"There is no variable {name!r}, only {checks.listed(known)}.{checks.suggest(name, known)}"
            )
        return own.aliases[name]

    def checked(self, name: str, value: Any) -> tuple[Any, Any]:
        variable = self.named(name)
        array, kind = np.asarray(value), backing(variable).dtype
        is_exact = kind.is_floating or (
            array.dtype.kind in "biuf" and (array == array.astype(kind.as_numpy_dtype)).all()
        )
        if array.dtype.kind not in "biuf" or array.shape != tuple(variable.shape) or not is_exact:
            raise ConfigError(
                f"{name} is {variables.described(variable)}, so it can't be set to {value!r:.80}."
            )
        return variable, array.astype(kind.as_numpy_dtype)

    def _weights_of(self, state: State) -> list[tuple[Any, Any]]:
        variables.check_same_vocabularies(self.about["vocabularies"], state.about)
        return [
            pair
            for group in ("model", "state")
            for pair in self._own.matched(group, state.groups[group])
        ]

    def _each_copy(self, variable: Any) -> list[Any]:
        return [self._replicas.read([variable], index)[0] for index in range(self._replicas.local)]


def _checksum(tensor: Any) -> int:
    """A sum of its words, which runs at the speed of memory and changes with any one bit."""
    data = np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)
    words, rest = np.split(data, [len(data) // 8 * 8])
    return int(words.view(np.uint64).sum()) + int.from_bytes(rest.tobytes(), "little")
