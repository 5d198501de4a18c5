"""Holds small helpers that know nothing of training: argument checks, logging, paths and files."""
