"""Stores a job's checkpoints: their format, their folders and which of them to keep."""
