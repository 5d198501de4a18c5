"""Reads rows, puts them in one global order and splits them among workers."""
