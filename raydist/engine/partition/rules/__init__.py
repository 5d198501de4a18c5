"""Holds the sharding rules, by family of ops. `base` says how to write one.

An op that has no rule is computed whole on each replica, which is slow but never wrong.
"""

from raydist.engine.partition.rules import (  # noqa: F401 (importing a module registers its rules)
    elementwise,
    indexing,
    reductions,
    reshaping,
    rowwise,
    slicing,
    sources,
)
from raydist.engine.partition.rules.base import RULES, rule_for

__all__ = ["RULES", "rule_for"]
