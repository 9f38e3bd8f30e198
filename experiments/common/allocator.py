"""Tunes malloc for commands that free and reallocate the same large buffers at every step."""

import ctypes
import platform

# The options of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def disable_malloc_trim() -> None:
    """Stops glibc from returning XLA's scratch buffer to the kernel after each step, which costs page faults."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in [(_M_TRIM_THRESHOLD, 2**31 - 1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)]:
            ctypes.CDLL(None).mallopt(option, value)
