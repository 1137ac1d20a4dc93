"""Keeping freed memory for the next step on a CPU, as torch's caching allocator does on a GPU."""

import ctypes
import mmap
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # From glibc's malloc.h.
HUGE_HEAP = 4 << 30  # Bytes of addresses. They cost no memory until they are used.


@cache
def keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, and the next step faults its pages in again, one by one.

    So the heap is told to take every block and never to shrink, and its next part to lie on huge pages.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    libc.valloc.restype = ctypes.c_void_p
    block = ctypes.c_void_p(libc.valloc(ctypes.c_size_t(HUGE_HEAP)))
    libc.madvise(block, ctypes.c_size_t(HUGE_HEAP), mmap.MADV_HUGEPAGE)
    libc.free(block)
