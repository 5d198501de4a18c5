"""The rules, by family. An op that has none is computed whole, which is slow but never wrong."""

from raydist.engine.partition.rules import (  # noqa: F401 (each enters its rules in the table)
    elementwise,
    indexing,
    products,
    reductions,
    reshaping,
    rowwise,
    sequences,
    slicing,
    sources,
)
from raydist.engine.partition.rules.table import RULES, rule_for

__all__ = ["RULES", "rule_for"]
