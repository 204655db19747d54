"""`transfer`: scoring models that already exist."""
