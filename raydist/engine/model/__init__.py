"""Calls `model_fn`, checks what it returns and builds it."""
