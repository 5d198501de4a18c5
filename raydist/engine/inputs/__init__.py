"""Turns rows into the tensors that a model takes."""
