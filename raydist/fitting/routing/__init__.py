"""Routes the calls of Keras's `fit`, `evaluate` and `predict`, for `distribute` and `raydist run`."""
