"""What it takes to run Keras's callbacks outside of its `fit`, and to keep their state."""
