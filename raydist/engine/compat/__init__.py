"""Holds every private name and patch of TensorFlow and Keras, each with its reason."""
