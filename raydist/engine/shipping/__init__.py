"""What `fit` sends to workers in place of the model: its variables, and the graphs of its steps."""
