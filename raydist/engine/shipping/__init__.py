"""Sends workers what `fit` needs in place of the model: its variables, and its steps' graphs."""
