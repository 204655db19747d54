"""`tune`: searching any job's settings."""
