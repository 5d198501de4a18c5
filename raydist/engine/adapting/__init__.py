"""Says what a preprocessing layer must learn from the rows, and gives it the result."""
