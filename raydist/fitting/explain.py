"""Implements `explain`, which reports how a training step of `fit` would be divided."""

from typing import TYPE_CHECKING, Any

from raydist.cluster.request import ResourceRequest, from_scaling
from raydist.config import Config
from raydist.data import local
from raydist.data.options import is_input_fn
from raydist.data.schema import SchemaError
from raydist.driver.state import restore
from raydist.fitting import data, earlier_calls, keras2, strategies
from raydist.input import Input
from raydist.messages import InputFn
from raydist.util import checks

if TYPE_CHECKING:
    from ray.train import ScalingConfig

    from raydist.engine.explaining import FirstBatch
    from raydist.engine.partition.report import Report


@keras2.bridged
@strategies.as_one_process
def explain(
    model: Any,
    x: Any = None,
    y: Any = None,
    *,
    batch_size: int | None = None,
    scaling: "ScalingConfig | None" = None,
    config: Config | None = None,
) -> "Report":
    """Returns how `fit` would divide a training step. It starts no worker, and changes no weight.

    The arguments are those of `fit`. Without `scaling`, it assumes two replicas on CPUs.
    """
    from raydist.engine import explaining, live

    live.check(model)
    config = Config() if config is None else config
    checks.instance("config", config, Config, "raydist.Config")
    request = ResourceRequest(2, {}) if scaling is None else from_scaling(scaling)
    unused = dict.fromkeys(("sample_weight", "steps_per_epoch", "class_weight"))
    input = data.as_input(x, None, y=y, batch_size=batch_size, shuffle=False, **unused)
    first = _first_batch(input, model, config.seed)
    replicas = request.workers * request.devices
    return explaining.explain(model, first, config, replicas, request.accelerator)


def _first_batch(input: Input, model: Any, seed: int) -> "FirstBatch":
    from raydist.engine.explaining import FirstBatch

    if iterator := data.keras_iterator(input):
        try:
            return FirstBatch.of_block(iterator.first_block())
        finally:
            iterator.close()
    record = earlier_calls.with_columns(restore.first_record(), model, input)
    if is_input_fn(input):
        source = InputFn(input.source, None, "auto", seed, False, record.global_seed)
        return FirstBatch.of_input_fn(source)
    dataset = local.open_dataset(input, quiet=True)
    try:
        schema = dataset.schema_for(record.classes, [each.name for each in record.features])
        return FirstBatch(dataset.example(schema), dataset.start.batch_size)
    except SchemaError as error:
        raise dataset.explain(error) from None
    finally:
        dataset.cancel()
