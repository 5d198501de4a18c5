"""Where the examples and their data are."""

import os

import pytest
from processes import ROOT

JOBS = ROOT / "jobs"
FASHION = "/usr/share/datasets/fashion-mnist"
needs_fashion = pytest.mark.skipif(
    not os.path.isdir(FASHION), reason="needs Debian's dataset-fashion-mnist"
)
