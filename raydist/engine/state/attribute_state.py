"""Tracks the plain attributes that callbacks have set on a `Trainer`'s model."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

from raydist.engine.comm import copies
from raydist.engine.model import reachable, retracing
from raydist.engine.model.attributes import Attributes, AttributeValues, with_weights
from raydist.engine.model.built import BuiltModel


class AttributeState:
    """Holds the attributes that callbacks have set, and the values that each step was traced with.

    As in Keras, a step keeps the values of its trace until a callback has it traced anew.
    """

    def __init__(self, built: BuiltModel) -> None:
        self._built = built
        weights = list(built.variables.weights.values())
        self._attributes = Attributes(lambda: with_weights(built.resolved.reached, weights))
        self._attributes.mark_built()
        self._assigned: AttributeValues = {}
        # By step: the values that it is to be traced with, and those that its loops were.
        self._traced: dict[str, AttributeValues] = {}
        self._compiled: dict[str, AttributeValues] = {step: {} for step in retracing.STEPS.values()}

    def changes(self) -> AttributeValues:
        """Returns the attributes that callbacks have changed, or that an eager step has."""
        if self._built.eager and self._built.resolved.follows_keras:
            now = self._attributes.get()
            return {
                key: now[key] for key in self._assigned if key in now
            } | self._attributes.changes()
        return dict(self._assigned)

    def about(self) -> dict[str, Any]:
        """Returns the entries that a checkpoint's `about` holds for the attributes."""
        changes = self.changes()
        return {"attributes": changes, "traced": dict(self._traced)} if changes else {}

    def restore(self, about: Mapping[str, Any]) -> None:
        """Sets the attributes that a checkpoint's `about` has, and resets the others."""
        stored = dict(about.get("attributes", {}))
        self._attributes.set(self._attributes.as_built(self._assigned) | stored)
        self._assigned = stored
        self._traced = dict(about.get("traced", {}))

    def apply(self, changes: AttributeValues, remade: Collection[str]) -> None:
        """Sets attributes, and has the steps named in `remade` traced anew."""
        self._assigned |= changes
        self._attributes.set(changes)
        if remade:
            self._traced = {step: x for step, x in self._traced.items() if step not in remade}
            draws = self._built.resolved.draws
            counters = retracing.restarted_draws(copies.of(draws, 0).numpy(), remade)
            copies.assign_total(draws, counters, self._built.replicas.rank)

    def take_if_outdated(self, training: bool) -> bool:
        """Returns whether the step must be traced anew for the next run, and assumes it will be."""
        step = retracing.STEPS[training]
        traced = self._traced.setdefault(step, dict(self._assigned))
        compiled = self._compiled[step]
        self._compiled[step] = traced
        return compiled is not traced and repr(compiled) != repr(traced)

    def as_traced(self, training: bool) -> contextlib.AbstractContextManager[None]:
        """Gives the attributes, within the block, their values at the step's first trace."""
        traced = self._traced[retracing.STEPS[training]]
        older = reachable.changed(
            self._assigned, self._attributes.as_built(self._assigned) | traced
        )
        return self._attributes.set_to(older) if older else contextlib.nullcontext()
