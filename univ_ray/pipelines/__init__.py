"""Each command as one function that reads top to bottom."""
