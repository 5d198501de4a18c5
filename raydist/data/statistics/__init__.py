"""Computes statistics of an input in one pass, as tasks. Nothing here needs TensorFlow."""
