"""The driver: it alone decides when to run, call hooks, save and stop."""
