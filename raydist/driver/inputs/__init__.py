"""Opens each kind of input for a job."""
