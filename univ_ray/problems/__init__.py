"""Source problems: other ways to label the same images."""
