"""Reading rows, putting them in one global order and splitting them among workers."""
