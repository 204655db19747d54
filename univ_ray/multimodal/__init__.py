"""`namrank` and `search`: one space for images and text, and retrieval in it."""
