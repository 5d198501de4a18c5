"""Implements `fit`, which makes a job of the caller's own model, Keras's data and callbacks."""
