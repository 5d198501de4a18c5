"""Implements `raydist doctor`, which checks whether a job would work on this cluster."""
