"""Holds the code that runs in each worker, whether that is a Ray actor or this process."""
