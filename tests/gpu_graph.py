"""Reads a traced loop as a GPU would run it, by the kernels that TensorFlow registers for GPUs.

The first CPU device is the host, and the further logical ones stand in for GPUs.
"""

import functools
import graphlib
import os

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import kernels, op_def_registry, tensor_util

import raydist
from raydist.engine.compat.patching import patch
from raydist.engine.engine import Engine
from raydist.engine.step import loop, returning

# Where a tensor lies. `ROWS` is the host too, for the rows of many steps.
HOST, ROWS, DEVICE, CONSTANT = "host", "rows", "device", "constant"
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# From ToNcclType in TensorFlow's nccl_manager.cc. The kernels' registrations don't say.
NCCL_TYPES = (tf.float16, tf.float32, tf.float64, tf.int64)
_OWN, _TENSORFLOWS = (os.path.dirname(each.__file__) + os.sep for each in (raydist, tf))
# These make the ops of the traced step again, so those are the model's.
_COPYING = ("_create", "_branch", "_loop")

_graphs, _readings = {}, []
_from_func_graph = atomic_function.from_func_graph


def keeping(name, graph, *args, **kwargs):
    """A function's definition lacks the lines that made its ops, which its graph still has."""
    _graphs[tf.compat.as_str(name)] = graph
    return _from_func_graph(name, graph, *args, **kwargs)


def is_host(device):
    return device.endswith("CPU:0")


@functools.cache
def _kernels(op_type, device):
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    return [each for each in found if each.device_type == device and not each.label]


@functools.lru_cache(1)
def _attributes(op):
    """Each use of `node_def` parses it anew."""
    return op.node_def.attr


def kernel_for(op, *devices):
    attributes = _attributes(op)
    values = {name: attributes[name] for name in _constrained(op.type, devices)}
    types = tuple(
        (name, frozenset(value.list.type if value.HasField("list") else [value.type]))
        for name, value in values.items()
    )
    return _kernel_with(op.type, devices, types)


@functools.cache
def _constrained(op_type, devices):
    """The attributes by which the op's kernels differ."""
    found = (each for device in devices for each in _kernels(op_type, device))
    return sorted({constraint.name for each in found for constraint in each.constraint})


@functools.cache
def _kernel_with(op_type, devices, types):
    def allows(constraint):
        return dict(types)[constraint.name] <= set(constraint.allowed_values.list.type)

    candidates = (each for device in devices for each in _kernels(op_type, device))
    return next((each for each in candidates if all(map(allows, each.constraint))), None)


def _names(op, arguments):
    """The name of each input or output. An argument may be a list."""
    for each in arguments:
        count = op.get_attr(each.number_attr) if each.number_attr else 1
        yield from [each.name] * (
            len(op.get_attr(each.type_list_attr)) if each.type_list_attr else count
        )


def _bodies(op):
    values = _attributes(op).values() if _takes_functions(op.type) else ()
    names = [value.func.name for value in values if value.HasField("func")]
    names += [each.name for value in values for each in value.list.func]
    return [_graphs[name] for name in sorted(names)]


@functools.cache
def _takes_functions(op_type):
    definition = op_def_registry.get(op_type)
    return not definition or any("func" in each.type for each in definition.attr)


@functools.cache
def _live(graph):
    """In order, with what each waits for. TensorFlow prunes what no result and no side effect needs."""
    needs, pending = {}, [*(each.op for each in graph.outputs), *graph.control_outputs]
    while pending:
        if (op := pending.pop()) not in needs:
            needs[op] = [*(each.op for each in op.inputs), *op.control_inputs]
            pending += needs[op]
    as_made = {op: needs[op] for op in graph.get_operations() if op in needs}
    return {op: needs[op] for op in graphlib.TopologicalSorter(as_made).static_order()}


def _origin(op):
    """The line that made an op, outside TensorFlow. TensorFlow's gradients and the model's ops have none."""
    for frame in reversed(list(op.traceback or ())):
        if frame.filename.endswith(("backprop.py", "gradients_util.py")):
            break
        if frame.filename.endswith("emit.py") and frame.name in _COPYING:
            break
        if not frame.filename.startswith(_TENSORFLOWS) and "compat" not in frame.filename:
            return f"{frame.filename}:{frame.lineno}"
    return ""


def _is_draw(op):
    """raydist makes a model's draws for it, but their kind, type and seed are the model's."""
    return op.type.startswith("Stateless") and "shape" in op.op_def.input_arg[0].name


class Reading:
    """Where each op of a function would run, and where each tensor would lie.

    Attributes:
        faults: Those of ops that raydist made. What a model's own ops cost, they cost in Keras too.
    """

    def __init__(self, function, arguments, rows):
        self.faults = set()
        given = [*arguments, *function.captured_inputs]
        places = list(map(self._place_of, given))
        places[:rows] = [ROWS if place == HOST else place for place in places[:rows]]
        self._read(function.graph, places, "", in_step=False)

    def _place_of(self, tensor):
        return HOST if tensor.dtype == tf.int32 or is_host(tensor.device) else DEVICE

    def _fault(self, op, text, *others):
        for origin in map(_origin, (op, *others)):
            if origin.startswith(_OWN):
                self.faults.add(f"{origin.removeprefix(_OWN)}: {op.type} {text}")
                return

    def _read(self, graph, given, device, *, in_step):
        places = dict(zip((each.ref() for each in graph.inputs), given, strict=True))
        for op in _live(graph):
            if op.type != "Placeholder":
                inputs = [places[each.ref()] for each in op.inputs]
                outputs = self._outputs(op, inputs, op.device or device, in_step)
                places.update(zip((each.ref() for each in op.outputs), outputs, strict=True))
        return [places[each.ref()] for each in graph.outputs]

    def _outputs(self, op, inputs, device, in_step):
        if "_XlaMustCompile" in _attributes(op) and op.get_attr("_XlaMustCompile"):
            self._check_compiles(op)
            return [HOST if is_host(device) else DEVICE] * len(op.outputs)
        if op.type in CALLS:
            return self._read(*_bodies(op), inputs, device, in_step=in_step)
        if op.type.endswith("While"):
            body, _ = _bodies(op)
            inputs = [
                self._place_of(tensor) if place == CONSTANT else place
                for tensor, place in zip(op.inputs, inputs, strict=True)
            ]
            after = self._read(body, inputs, device, in_step=True)
            for tensor, start, end in zip(op.inputs, inputs, after, strict=True):
                if (start, end) == (HOST, DEVICE) and tensor.dtype != tf.variant:
                    self._fault(op, f"carries {tensor.name} from the device to the host")
            return inputs
        if op.type.endswith(("If", "Case")):
            if inputs[0] == DEVICE and in_step:
                self._fault(op, "branches on a value that is on the device")
            ends = [self._read(each, inputs[1:], device, in_step=in_step) for each in _bodies(op)]
            return [DEVICE if DEVICE in each else HOST for each in zip(*ends, strict=True)]
        is_folded = not op._is_stateful and set(inputs) <= {CONSTANT}
        if is_folded or (op.outputs and tensor_util.constant_value(op.outputs[0]) is not None):
            return [CONSTANT] * len(op.outputs)
        return self._run(op, inputs, device, in_step)

    def _run(self, op, inputs, device, in_step):
        pairs = list(zip(op.inputs, inputs, strict=True))
        resources = [place for tensor, place in pairs if tensor.dtype == tf.resource]
        kernel = kernel_for(op, "GPU", "DEFAULT")
        has_text = any(each.dtype == tf.string for each in [*op.inputs, *op.outputs])
        on_host = resources[0] == HOST if resources else is_host(device)
        if not (on_host or kernel or has_text or _is_draw(op)):
            types = ", ".join(dict.fromkeys(each.dtype.name for each in [*op.inputs, *op.outputs]))
            self._fault(op, f"has no GPU kernel for {types}")
        if op.type.startswith("Collective"):
            self._check_collective(op)
        on_host = on_host or not kernel

        def lies_on_host(name):
            return on_host or name in kernel.host_memory_arg

        for (tensor, place), name in zip(pairs, _names(op, op.op_def.input_arg), strict=True):
            is_copied = place == DEVICE and lies_on_host(name) and tensor.dtype != tf.resource
            is_meant = "_to_host" in op.name or name == "seed" or _is_draw(tensor.op)
            # TensorFlow's gradient of a loop keeps shapes in lists, and copies them back itself.
            is_meant |= tensor.op.type == "TensorListPopBack" and tensor.dtype == tf.int32
            if is_copied and in_step and not is_meant:
                self._fault(
                    op, f"needs its {name}, from {tensor.op.type}, copied to the host", tensor.op
                )
            if place == ROWS and not lies_on_host(name):
                self._fault(op, "copies all the run's rows to the device, in each step")
        names = _names(op, op.op_def.output_arg)
        return [
            resources[0]
            if tensor.dtype == tf.resource and resources
            else HOST
            if lies_on_host(name)
            else DEVICE
            for tensor, name in zip(op.outputs, names, strict=True)
        ]

    def _check_collective(self, op):
        if op.inputs[0].dtype not in NCCL_TYPES:
            self.faults.add(f"{_origin(op)}: NCCL has no {op.inputs[0].dtype.name} for {op.type}")
        if "AllToAll" in op.type:
            self.faults.add(f"{_origin(op)}: {op.type} reaches only the GPUs of one process")
        if op.get_attr("communication_hint") != b"nccl":
            self.faults.add(f"{_origin(op)}: {op.type} would go through the host, not NCCL")

    def _check_compiles(self, call):
        for op in (op for body in _bodies(call) for op in _live(body)):
            if _bodies(op):
                self._check_compiles(op)
            elif op.type != "Placeholder" and not kernel_for(op, "XLA_GPU_JIT"):
                self._fault(op, "can't be compiled by XLA for a GPU")


def collectives(graph, device, faults):
    """One replica's, in the order in which it launches them. NCCL hangs unless that is fixed."""
    found, last, after_last = [], None, set()
    for op, needs in _live(graph).items():
        if not after_last.isdisjoint(needs):
            after_last.add(op)
        if op.type.startswith("Collective") and op.device == device:
            inner = [(op.type, op.inputs[0].dtype.name, str(op.inputs[0].shape))]
        else:
            inner = [each for body in _bodies(op) for each in collectives(body, device, faults)]
        if inner:
            if last is not None and op not in after_last:
                faults.add(f"nothing orders {op.name} ({_origin(op)}) after {last.name}")
            found, last, after_last = found + inner, op, {op}
    return found


def read(function, arguments, rows, devices):
    """The faults, and each replica's collectives in their order. The first arguments are `rows`."""
    faults = Reading(function, arguments, rows).faults
    return faults, [collectives(function.graph, device, faults) for device in devices]


def watch():
    """On a worker: each traced loop is read when it has first run."""
    atomic_function.from_func_graph = keeping
    # Each model's graphs take some 40 MB.
    patch(Engine, "__init__", lambda init, *args: _graphs.clear() or init(*args))

    def watched(run, self, rows, *bounds):
        result = run(self, rows, *bounds)
        if hasattr(self._run, "graph") and not hasattr(self, "is_read"):
            self.is_read, built = True, getattr(self, "body", self).built
            arguments = tf.nest.flatten([rows, loop.arguments(*bounds)])
            packed = len(tf.nest.flatten(rows.packed))
            faults, orders = read(self._run, arguments, packed, built.replicas.devices)
            _readings.append((faults | _misplaced(rows, built), orders))
            _live.cache_clear()
        return result

    patch(loop.DefaultLoop, "run", watched)
    patch(returning.CollectingLoop, "run", watched)


def _misplaced(rows, built):
    """Rows of floats must lie on their replica's device before a run begins, unless that is off."""
    wanted = (
        built.replicas.devices if built.config.prefetch_to_device else ["CPU:0"] * len(rows.packed)
    )
    return {
        f"the rows of {device} lie on {tensor.device}"
        for packed, device in zip(rows.packed, wanted, strict=True)
        for tensor in tf.nest.flatten(packed)
        if tensor.dtype.is_floating and tensor.device[-5:] != device[-5:]
    }


def take_readings():
    """Those since this was last asked."""
    taken, _readings[:] = list(_readings), []
    return taken
