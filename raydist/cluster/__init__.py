"""Manages groups of workers: one worker in this process, or Ray actors in a placement group."""
