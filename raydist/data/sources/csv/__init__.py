"""Reads CSV and TSV files: finds their dialect, parses their rows and infers their types."""
