"""Holds the replicas, their copies of variables, and the collectives between them."""
