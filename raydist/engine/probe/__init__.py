"""Measures, on a few rows, what a step needs for the parts of a batch to add up to the whole."""
