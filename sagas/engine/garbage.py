"""Frees discarded replays. A body's objects form reference cycles, and Python schedules collections by object count."""

import gc

MAX_DISCARDED_BYTES = 64 * 1024 * 1024

_discarded_byte_count = 0


def count_discarded_bytes(byte_count: int) -> None:
    global _discarded_byte_count
    _discarded_byte_count += byte_count


def collect_if_due() -> None:
    """Call this outside a transaction, because a collection of the whole heap is slow."""
    global _discarded_byte_count
    if _discarded_byte_count > MAX_DISCARDED_BYTES:
        _discarded_byte_count = 0
        gc.collect()
