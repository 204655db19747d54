"""Handing freed memory back to the system."""

import gc

import pyarrow as pa

_LONG_LISTING_BYTES = 2**26


def release_unused() -> None:
    """Call it after a long listing, which leaves much behind in Arrow's heap and in malloc's."""
    if pa.total_allocated_bytes() > _LONG_LISTING_BYTES:  # Else it is not worth half a second.
        gc.collect()
    pa.default_memory_pool().release_unused()
    pa.system_memory_pool().release_unused()
