"""`Job`: a job as its `model_dir` shows it."""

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
        """One of "running", "finished", "stopped", "failed" and "dead"."""
        return str(status.current(self._store)["state"])

    @property
    def params(self) -> Any:
        """The `Trainer`'s `params` at the newest checkpoint, as JSON holds them."""
        return self._store.params()

    @property
    def history(self) -> pa.Table:
        """As `Result.history`, for all steps up to the newest checkpoint."""
        return self._store.history()

    @property
    def checkpoints(self) -> list[int]:
        """The steps that have one, oldest first."""
        return self._store.steps(undamaged=True)

    def variables(
        self, checkpoint: "int | str | os.PathLike[str] | Checkpoint | None" = None
    ) -> dict[str, NDArray[Any]]:
        """As `Trainer.variables`."""
        return self._store.using(checkpoint, lambda saved: saved.state.final_weights())
