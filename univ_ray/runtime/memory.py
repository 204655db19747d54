"""Handing freed memory back to the system."""

import pyarrow as pa


def release_unused() -> None:
    """Shrink Arrow's and malloc's heaps, which stay large after a long listing of files."""
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()
