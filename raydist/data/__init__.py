"""Reading rows, putting them in one global order and dealing them to workers."""
