"""Predicts an `Input` as a lazy Ray Dataset, on the workers that train and evaluate.

The Dataset's tasks read the rows part by part (`parts`), and ask this process for each part's
predictions (`relay`). A thread here has the workers compute them (`service`).
"""
