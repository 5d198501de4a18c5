"""Runs Keras's callbacks outside of Keras's `fit`, and stores their state in checkpoints."""
