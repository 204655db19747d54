"""Handing freed memory back to the system."""

import pyarrow as pa


def release_unused() -> None:
    """Call it after a long listing, which leaves much behind in Arrow's heap and in malloc's."""
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()
