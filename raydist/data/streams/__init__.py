"""Implements `stream=True`: a Dataset that runs anew in each epoch, and has no known length."""
