"""Shards variables, so that each replica stores a slice: optimizers' slots, and embeddings."""
