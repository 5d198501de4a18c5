"""Hooks: code that the driver calls between runs."""

from raydist.hooks.base import Context, Hook
from raydist.hooks.progress import Log, Progress

__all__ = ["Context", "Hook", "Log", "Progress"]
