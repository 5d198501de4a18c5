"""Checkpoints: their format, their store and which to keep."""
