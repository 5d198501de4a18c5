"""Connects to Ray, sets up a process's accelerators, and holds Ray's private names."""
