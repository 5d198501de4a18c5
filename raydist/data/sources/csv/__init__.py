"""CSV and TSV files: their dialect, their records, and the types of their cells."""
