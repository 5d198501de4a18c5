"""`fit`: makes a `Trainer`'s job out of a live model, Keras's kinds of data, and callbacks."""
