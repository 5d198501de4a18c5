"""Holds the driver, which alone decides when to run steps, call hooks, save and stop."""
