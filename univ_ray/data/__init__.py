"""From the layouts that users bring to one table of samples, and on to shards."""
