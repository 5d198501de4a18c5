"""Implements `raydist.distribute`, under which Keras's own methods run on workers."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from raydist.cluster.request import from_scaling
from raydist.config import Checkpoints, Config, Recovery
from raydist.errors import ConfigError
from raydist.fitting import callers, entry, overrides
from raydist.fitting.evaluate import evaluate
from raydist.fitting.fit import fit
from raydist.fitting.predict import predict
from raydist.fitting.routing import patches, sizes
from raydist.fitting.routing.folders import CallFolders
from raydist.input import Input
from raydist.runtime import accelerators
from raydist.util import checks
from raydist.util.log import Waiting, logger

if TYPE_CHECKING:
    from ray.train import ScalingConfig

# The modules between a script's call and the function that serves it.
ROUTING_MODULES = (__name__, patches.__name__)
_LAUNCHERS = ("raydist.cli", "raydist.fitting.routing.script")
# These read data in threads of their own.
_READERS = ("keras.src.trainers.data_adapters.", "tf_keras.src.utils.data_utils")
_FUNCTIONS: dict[str, Callable[..., Any]] = {"fit": fit, "evaluate": evaluate, "predict": predict}


@dataclasses.dataclass(eq=False)
class _OpenBlock:
    """Holds the options of one block of `distribute`.

    Attributes:
        owner: The thread that has opened it.
        outsiders: The other threads that were running by then.
        said: The lines that it has logged.
    """

    scaling: "ScalingConfig | None"
    folders: CallFolders | None
    config: Config
    checkpoints: Checkpoints
    recovery: Recovery
    owner: threading.Thread = dataclasses.field(default_factory=threading.current_thread)
    outsiders: list[threading.Thread] = dataclasses.field(default_factory=threading.enumerate)
    said: set[str] = dataclasses.field(default_factory=set)

    def say(self, line: str) -> None:
        if line not in self.said:
            self.said.add(line)
            logger.info("%s", line)

    def can_leave_to_keras(self, name: str, model: Any) -> bool:
        """Returns whether Keras's own method does all that raydist's would in this process."""
        if name == "predict":
            return True
        # Keras would give each replica of a mirrored model its own batch norm and its own noise.
        if model.distribute_strategy.num_replicas_in_sync > 1:
            return False
        return name == "evaluate" or (self.folders is None and self.config == Config())

    def call(self, name: str, model: Any, arguments: dict[str, Any], *, on_workers: bool) -> Any:
        """Calls raydist's function of this name. Any override of the model's is already running."""
        options: dict[str, Any] = {"config": self.config}
        if on_workers:
            options |= {"scaling": self.scaling, "recovery": self.recovery}
        function = functools.partial(overrides.directly, _FUNCTIONS[name], **options)
        if name == "fit" and self.folders:
            return self.folders.fit(function, model, arguments | {"checkpoints": self.checkpoints})
        return function(model, **arguments)


_blocks: list[_OpenBlock] = []
# raydist serves one call at a time.
_turn = threading.Lock()
# A forked process can't use its parent's workers.
os.register_at_fork(after_in_child=_blocks.clear)


@contextlib.contextmanager
def distribute(
    scaling: "ScalingConfig | None",
    *,
    model_dir: str | os.PathLike[str] | None = None,
    config: Config = Config(),
    checkpoints: Checkpoints = Checkpoints(),
    recovery: Recovery = Recovery(),
) -> Iterator[None]:
    """Runs `model.fit`, `evaluate` and `predict` on workers in a `with` block, whoever calls them.

    A call that is too small to gain, or that a callback makes, runs where it is. The arguments are
    those of `raydist.fit`. With a `model_dir`, a script that is run again resumes.
    """
    checks.instance("config", config, Config, "raydist.Config")
    checks.instance("checkpoints", checkpoints, Checkpoints, "raydist.Checkpoints")
    checks.instance("recovery", recovery, Recovery, "raydist.Recovery")
    if model_dir is None and checkpoints != Checkpoints():
        raise ConfigError("checkpoints needs a place for them. Give model_dir=...")
    if scaling is None and (recovery.spares or recovery.stall_secs):
        raise ConfigError("spares and stall_secs need workers. Give scaling=ScalingConfig(...).")
    if scaling is not None and from_scaling(scaling).accelerator == "TPU":
        accelerators.leave_tpu()
    folders = None if model_dir is None else CallFolders(model_dir)
    block = _OpenBlock(scaling, folders, config, checkpoints, recovery)
    with _patches.applied():
        _blocks.append(block)
        try:
            yield
        finally:
            if block in _blocks:
                _blocks.remove(block)


def _route(name: str, original: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    """Serves one call of Keras's method `original`, on workers or in this process."""
    block = _current_block()
    arguments = _by_name(original, model, args, kwargs) if block else None
    if block is None or arguments is None:
        return original(model, *args, **kwargs)
    # Another thread may be working for the call that is under way, so it must not wait for that.
    is_other_thread = threading.current_thread() is not block.owner
    if _is_called_by_raydist() or (is_other_thread and entry.is_any_under_way()):
        # Keras's own `fit` validates by `evaluate`.
        if "_use_cached_eval_dataset" not in arguments:
            block.say(f"{name} runs in this process where it is called during another call")
        return original(model, *args, **kwargs)
    with entry.under_way():
        has_input = any(isinstance(each, Input) for each in arguments.values())
        is_small = not has_input and sizes.is_small(model, name, arguments)
        on_workers = block.scaling is not None and not is_small
        block.say(_place(name, block.scaling, is_small=is_small))
        if on_workers or has_input or not block.can_leave_to_keras(name, model):
            with _taking_turn():
                return block.call(name, model, arguments, on_workers=on_workers)
        return original(model, *args, **kwargs)


_patches = patches.ModelPatches(_route)


def _current_block() -> _OpenBlock | None:
    """Returns this thread's innermost block, or else the newest in which the thread has started."""
    thread = threading.current_thread()
    newest_first = _blocks[::-1]
    own = [each for each in newest_first if each.owner is thread]
    shared = [each for each in newest_first if thread not in each.outsiders]
    return next(iter(own or shared), None)


def _by_name(method: Any, model: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """Returns a call's arguments after the model, or `None` if Keras is about to refuse them."""
    try:
        bound = _signature(method).bind(model, *args, **kwargs)
    except TypeError:
        return None
    _, *names = bound.signature.parameters
    return dict(zip(names, args, strict=False)) | dict(kwargs)


_signature = functools.lru_cache(inspect.signature)


def _is_called_by_raydist() -> bool:
    """Returns whether the call comes from within another: from a callback, a hook or its data."""
    modules = map(callers.module_of, callers.frames())
    outer = list(itertools.dropwhile(ROUTING_MODULES.__contains__, modules))
    # A pipeline's Python functions run in TensorFlow's threads, where this module calls them.
    if "tensorflow.python.ops.script_ops" in outer:
        return True
    return any(each.startswith(("raydist.", *_READERS)) for each in set(outer) - set(_LAUNCHERS))


def _place(name: str, scaling: "ScalingConfig | None", *, is_small: bool) -> str:
    """Returns the line of the log that says where such a call runs."""
    if scaling is None:
        return f"{name} runs in this process"
    if is_small:
        return f"{name} runs in this process where it is too small to gain from workers"
    return f"{name} runs on workers"


@contextlib.contextmanager
def _taking_turn() -> Iterator[None]:
    waiting = Waiting()
    while not _turn.acquire(timeout=1):
        waiting.tick(lambda: "another thread's call to leave the workers")
    try:
        yield
    finally:
        _turn.release()
