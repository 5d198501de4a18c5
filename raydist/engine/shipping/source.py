"""`GraphSender`: traces the steps of the caller's model, in the caller's process, as workers want them."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from raydist.checkpoint.state import Arrays
from raydist.data.schema import Shard
from raydist.engine import mirror
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import device_compat, keras_compat
from raydist.engine.inputs.batches import ShardReader
from raydist.engine.inputs.staging import Stager
from raydist.engine.model import reachable, variables
from raydist.engine.model.attributes import Attributes, AttributeValues
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.shipping import model_replica, programs, summaries
from raydist.engine.shipping.delivered import Delivery, PythonChanges
from raydist.engine.shipping.packing import Packer, Serialize
from raydist.engine.step import forms
from raydist.engine.step.program import BatchForm
from raydist.engine.step.tracing import TraceOptions, Tracer
from raydist.errors import RaydistError
from raydist.messages import ModelFactory
from raydist.serialization.environment import holds_secret

Version = tuple[int, AttributeValues]
"""How often a step has been remade, and the `Attributes.changes` that it is traced with."""

# New workers get the graphs that the last ones had. One that has been dropped is traced again.
_MOST_KEPT = 32


class _Traced(NamedTuple):
    """A delivery, or the error of its trace.

    Attributes:
        for_python: The attributes that the step's Python functions can read, and their pickled values.
    """

    delivery: Delivery
    error: Exception | None = None
    for_python: tuple[Attributes, AttributeValues] | None = None


class GraphSender:
    """The caller's side of `Delivered`.

    Args:
        generator: Takes the place of Keras's global seed generator.
        version_of: Returns the version of the training step, or with `False` of the evaluation step.
        accelerator: That of the workers, or `None` if the worker is this process.

    Attributes:
        model_fn: The workers', if there are any.
        first_values: By key, what that lacks: sharded tables and their slots, which no worker gets whole.
        reset_keys: Those of the variables that `reset_metrics` needs.
    """

    def __init__(
        self,
        resolved: ResolvedSpec,
        generator: object,
        attributes: Attributes,
        version_of: Callable[[bool], Version],
        accelerator: str | None,
        serialize: Serialize,
    ) -> None:
        self._resolved = resolved
        self._generator = generator
        self._attributes = attributes
        self._version_of = version_of
        self._accelerator = accelerator
        refuse = resolved.refuse_unlabelled
        self._stager = Stager(resolved.model, Replicas(), custom=False, refuse_unlabelled=refuse)
        self._variables = variables.Variables(resolved)
        self._kept: dict[Hashable, _Traced] = {}
        self._for_python: dict[tuple[BatchForm, bool], tuple[Attributes, AttributeValues]] = {}
        self._errors: dict[tuple[BatchForm, bool], Exception] = {}
        self._held: dict[bool, Version] = {}
        self._packer: Packer | None = None
        self.first_values: Arrays = {}
        self.reset_keys = self._reset_keys() if accelerator else []
        if accelerator:
            self._pack_stand_in(serialize)

    def reader(self, example: Shard) -> ShardReader:
        """Matches an input to the model's inputs and outputs, of which workers know nothing."""
        with mirror.unwatched():
            return self._stager.reader(example.schema)

    def begin(self, factory: ModelFactory, replicas: int, reader: ShardReader) -> Delivery:
        """For workers that have no step yet. Returns the job's first.

        That decides how the optimizer is sharded, and so a job that goes on gets the same.
        """
        on_tpu = self._accelerator in ("TPU", "STATIC")
        self._options = TraceOptions.of(self._resolved, factory, replicas, on_tpu=on_tpu)
        self._held.clear()
        self._for_python.clear()
        form = forms.form_of(reader, with_features=False)
        return self._delivery(form, True, (0, self._attributes.unchanged))

    def trace(self, form: BatchForm, training: bool) -> Delivery:
        return self._delivery(
            form, training, self._held.get(training) or self._version_of(training)
        )

    def _delivery(self, form: BatchForm, training: bool, version: Version) -> Delivery:
        self._held[training] = version
        key = form, training, self._options, repr(version)
        found = self._kept.pop(key, None) or self._trace(form, training, version[1])
        self._kept = dict([*self._kept.items(), (key, found)][-_MOST_KEPT:])
        if found.error:
            self._errors[form, training] = found.error
        if found.for_python:
            self._for_python[form, training] = found.for_python
        return found.delivery

    def take_python_changes(self) -> PythonChanges:
        """Returns what the workers' copies of Python functions lack, and takes it that they get it."""
        changes = PythonChanges()
        for key, (attributes, sent) in self._for_python.items():
            if changed := _without_secrets(attributes.changed_since(sent)):
                changes[key] = changed
                self._for_python[key] = (attributes, sent | changed)
        return changes

    def write_summaries(self, noted: Sequence[summaries.SummaryCall]) -> None:
        summaries.write(noted, self._packer.writers if self._packer else {})

    def error(self, form: BatchForm, training: bool) -> Exception:
        """Returns what a trace has raised, for a worker that has found no other to take its place."""
        return self._errors[form, training]

    def take_if_outdated(self, training: bool) -> bool:
        """Returns whether the workers have to forget a step, and takes it that they then do."""
        if training not in self._held:
            return False
        held = self._held[training]
        now = self._version_of(training)
        # NaN is not equal to itself.
        if held == now or repr(held) == repr(now):
            return False
        del self._held[training]
        return True

    def reset_metrics(self, values: Arrays) -> Arrays:
        """Runs the model's own code on the job's values of `reset_keys`. Returns what it leaves."""
        with mirror.unwatched():
            self._variables.load_state_dict(values)
            self._resolved.model.reset_metrics()
            return self._variables.state_dict(values)

    def _reset_keys(self) -> list[str]:
        found, seeds = self._variables, self._resolved.reached.seeds
        # Keras doesn't list a `tf.Variable` among the variables of the metric that has it.
        held = reachable.find({"metrics": self._resolved.model.metrics}).paths
        others = [key for key in found.keys("extra") if id(found.by_key[key]) in held]
        if keras_compat.overrides(self._resolved.model, "reset_metrics"):
            others = [key for key in found.keys("model") if not found.by_key[key].trainable]
            others += [f"extra:{name}" for name in found.groups["extra"] if name not in seeds]
        return found.keys("metrics") + others

    def _pack_stand_in(self, serialize: Serialize) -> None:
        sent = model_replica.ModelReplica(self._resolved)
        tables = [layer.weights[0] for layer in sent.layers]
        ids = set(map(id, tables))
        shapes = [table.shape for table in tables]
        hollow = {
            key: each
            for key, each in self._variables.by_key.items()
            if id(each) in ids or (key.startswith("optimizer:") and each.shape in shapes)
        }
        code = programs.updating_code(self._resolved)
        code |= {f"The layer {layer.name!r}": layer for layer in sent.layers}
        self._packer = Packer(serialize, hollow.values())
        self.model_fn = functools.partial(model_replica.opened, self._packer.pack(sent, code))
        self.first_values = {key: each.numpy() for key, each in hollow.items()}

    def _trace(self, form: BatchForm, training: bool, changes: AttributeValues) -> _Traced:
        with (
            mirror.unwatched(),
            self._attributes.as_of(changes),
            keras_compat.using_global_seed_generator(self._generator),
            device_compat.tracing_for(self._accelerator, uses_xla=self._options.uses_xla),
        ):
            code = programs.updating_code(self._resolved)
            settings = _without_secrets(programs.attributes_for_updates(self._resolved).get())
            try:
                program = Tracer(self._resolved, self._options)(form, training)
            except RaydistError:
                raise
            except Exception as error:
                # It may be for want of a size, which the workers then ask for.
                return _Traced(Delivery(form, training, None, settings), error)
            parcel = (
                programs.pack(program, self._packer, code) if self._packer else lambda _: program
            )
            attributes = programs.attributes_for_python(program)
            values = attributes.get() if self._packer else {}
        for_python = (attributes, values) if values else None
        return _Traced(Delivery(form, training, parcel, settings), None, for_python)


def _without_secrets(attributes: Mapping[str, Any]) -> AttributeValues:
    return {
        key: value
        for key, value in attributes.items()
        if not (isinstance(value, str) and holds_secret(key.rpartition("/")[2], value))
    }
