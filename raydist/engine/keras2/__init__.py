"""Presents a Keras 2 model, its data and its callbacks to the engine as those of Keras 3."""
