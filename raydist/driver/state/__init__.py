"""Moves a job's state: from the workers to snapshots and checkpoints, and back."""
