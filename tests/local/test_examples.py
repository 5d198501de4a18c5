"""The examples in jobs/, as far as they show all without workers."""

import re

import pytest
from examples import JOBS, needs_fashion, write_some_fashion


@pytest.mark.parametrize("name", sorted(each.name for each in JOBS.glob("*.py")))
def test_each_has_the_usual_flags(job, capsys, name):
    with pytest.raises(SystemExit, match="0"):
        job(name, "--help")
    assert {"--workers", "--accelerator", "--data", "--model-dir"} <= set(
        capsys.readouterr().out.split()
    )


@pytest.mark.slow
@needs_fashion
def test_fashion_mnist_learns_in_one_epoch(job, tmp_path):
    """docs/performance.md has the accuracy after all of its rows and epochs."""
    data = write_some_fashion(tmp_path / "data", 16_000, 2000)
    said = job("fashion_mnist.py", "--data", str(data), "--epochs", "1", "--workers", "0")
    assert float(re.search(r"([\d.]+)%", said)[1]) >= 80
