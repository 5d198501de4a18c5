"""Runs the steps that can't be partitioned: eager ones, and those that depend on the replica."""
