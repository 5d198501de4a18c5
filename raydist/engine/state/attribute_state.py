"""`AttributeState`: what callbacks have set on a `Trainer`'s model, and what each step has of that."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from raydist.engine.comm import copies
from raydist.engine.model import reachable, remaking
from raydist.engine.model.attributes import Attributes, AttributeValues, with_weights
from raydist.engine.model.built import BuiltModel


class AttributeState:
    """As in Keras, a step keeps the values that it was traced with until a callback has it remade."""

    def __init__(self, built: BuiltModel) -> None:
        self._built = built
        weights = list(built.variables.weights.values())
        self._attributes = Attributes(lambda: with_weights(built.resolved.reached, weights))
        self._attributes.mark_built()
        self._set: AttributeValues = {}
        self._traced: dict[str, AttributeValues] = {}
        self._compiled: dict[str, AttributeValues] = {step: {} for step in remaking.STEPS.values()}

    def changes(self) -> AttributeValues:
        """Returns what callbacks have changed, or a step that runs as Python."""
        if self._built.eager and self._built.resolved.follows_keras:
            now = self._attributes.get()
            return {key: now[key] for key in self._set if key in now} | self._attributes.changes()
        return dict(self._set)

    def about(self) -> dict[str, Any]:
        """Returns what a checkpoint holds."""
        changes = self.changes()
        return {"attributes": changes, "traced": dict(self._traced)} if changes else {}

    def restore(self, about: Mapping[str, Any]) -> None:
        stored = dict(about.get("attributes", {}))
        self._attributes.set(self._attributes.as_built(self._set) | stored)
        self._set, self._traced = stored, dict(about.get("traced", {}))

    def apply(self, changes: AttributeValues, remade: Collection[str]) -> None:
        self._set |= changes
        self._attributes.set(changes)
        if remade:
            self._traced = {step: x for step, x in self._traced.items() if step not in remade}
            draws = self._built.resolved.draws
            counters = remaking.restarted_draws(copies.of(draws, 0).numpy(), remade)
            copies.set_total(draws, counters, self._built.replicas.rank)

    def take_if_outdated(self, training: bool) -> bool:
        """Comes before a run. Returns whether its step has to be traced anew, and takes it that it is."""
        step = remaking.STEPS[training]
        traced = self._traced.setdefault(step, dict(self._set))
        compiled = self._compiled[step]
        self._compiled[step] = traced
        return compiled is not traced and repr(compiled) != repr(traced)

    def as_traced(self, training: bool) -> contextlib.AbstractContextManager[None]:
        """Takes back for a while what has been set since the step's first trace."""
        traced = self._traced[remaking.STEPS[training]]
        older = reachable.changed(self._set, self._attributes.as_built(self._set) | traced)
        return self._attributes.set_to(older) if older else contextlib.nullcontext()
