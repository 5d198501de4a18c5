"""Reads and writes the values of variables."""
