"""A job's findings as an HTML page, as CSV files and in the terminal."""
