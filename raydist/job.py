"""Defines `Job`, which reads a job's status, history and weights from its `model_dir`."""

import os
from typing import TYPE_CHECKING, Any

import pyarrow as pa
from numpy.typing import NDArray

from raydist.checkpoint.store import Store
from raydist.hooks import status
from raydist.util import checks

if TYPE_CHECKING:
    from ray.train import Checkpoint


class Job:
    """Reads a job from its folder or URI, with no `model_fn`, Ray or TensorFlow.

    Each attribute is read anew, so it can be used while the job runs.
    """

    def __init__(self, model_dir: str | os.PathLike[str]) -> None:
        self._store = Store(checks.path("model_dir", model_dir))
        status.require_job(self._store)

    def __repr__(self) -> str:
        return f"Job({self._store.model_dir!r})"

    @property
    def status(self) -> str:
        """Returns "running", "finished", "stopped", "failed" or "dead"."""
        return str(status.current(self._store)["state"])

    @property
    def params(self) -> Any:
        """Returns the `Trainer`'s `params` at the newest checkpoint, as JSON holds them."""
        return self._store.params()

    @property
    def history(self) -> pa.Table:
        """Returns a table like `Result.history`, for all steps up to the newest checkpoint."""
        return self._store.history()

    @property
    def checkpoints(self) -> list[int]:
        """Returns the steps that have a checkpoint, oldest first."""
        return self._store.steps(undamaged=True)

    def variables(
        self, checkpoint: "int | str | os.PathLike[str] | Checkpoint | None" = None
    ) -> dict[str, NDArray[Any]]:
        """Returns a checkpoint's weights by Keras path, as `Trainer.variables` does.

        `checkpoint` is a step, a path, a `ray.train.Checkpoint` or "best"; by default the newest.
        """
        return self._store.using(checkpoint, lambda saved: saved.state.final_weights())
