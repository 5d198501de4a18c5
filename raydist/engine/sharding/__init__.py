"""Variables of which each replica holds a shard: an optimizer's slots, and embedding tables."""
