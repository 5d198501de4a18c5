"""Replicas, and the collectives between them."""
