"""Groups of workers: one in this process, or Ray actors in a placement group."""
