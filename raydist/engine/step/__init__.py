"""Builds one step of training or evaluation, and the compiled loop around it."""
