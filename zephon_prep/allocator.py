"""Tuning of the memory allocators. It uses calls, since forked and Ray workers do not get a new environment."""

import ctypes
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # glibc's malloc.h


@cache
def tune_allocator() -> None:
    """Make glibc reuse a worker's buffers of rows, since page faults would cost a fifth of a JSONL build.

    Download and upload buffers are larger, and are returned to the kernel: the threads would retain 300 MB of them.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 6 << 20)
        mallopt(_M_TRIM_THRESHOLD, 32 << 20)
        mallopt(_M_ARENA_MAX, 1)


def raise_mmap_threshold() -> None:
    """Make glibc reuse the memory of batches, by freeing one large block. Unlike `mallopt`, this fixes no setting."""
    bytes(30 << 20)
