"""What can be shown of TPUs without one."""

import sys

import pytest
from processes import ROOT, run
from ray.train import ScalingConfig

import raydist
from raydist import trainer


def test_a_slice_of_several_hosts_is_refused_by_name():
    scaling = ScalingConfig(
        use_tpu=True, num_workers=2, topology="2x2x2", accelerator_type="TPU-V4"
    )
    with pytest.raises(raydist.ConfigError, match=r"TPU-V4 2x2x2 .* takes 2 hosts"):
        trainer.from_scaling(scaling)


@pytest.mark.slow
def test_steps_trace_under_the_real_tpu_strategy(tmp_path):
    """One fused sum, and further ones for a masked loss's divisor and for sparse rows."""
    names = ["adam", "masked_weighted", "sparse_adam"]
    done = run([sys.executable, ROOT / "tests/tpu_trace.py", tmp_path, *names], tmp_path)
    assert done.stdout.split() == ["1", "4", "3"]
