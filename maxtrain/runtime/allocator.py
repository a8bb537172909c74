"""Keeps a CPU step from paying for its memory again every time.

XLA asks malloc for one large block of temporaries per step. glibc maps a fresh one each time, and
the kernel faults in and zeroes every page. Telling glibc to keep freed memory stops that, but then
small allocations land beside the block, its hole no longer fits it, and the heap doubles. So we
first leave a hole for the small ones, and the block always comes from the heap's top and returns there.
"""

import contextlib
import ctypes
import mmap
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # malloc.h
_DEFAULTS = {_M_TRIM_THRESHOLD: 128 << 10, _M_MMAP_MAX: 65536}
_ROOM_FOR_SMALL = 64 << 20  # address space only, until it is used


def hand_back() -> None:
    """Returns freed memory, such as the compiler's, to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def reusing_memory(block_bytes: int) -> Iterator[None]:
    """Does nothing without glibc. Only the main thread's heap can hold a large block, so run steps there."""
    if not block_bytes or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    libc.free.argtypes = [ctypes.c_void_p]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

    hand_back()
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    # The fence is large so that it, too, comes from the top and not from an older hole.
    hole, fence, block = map(libc.malloc, (_ROOM_FOR_SMALL, _ROOM_FOR_SMALL, block_bytes))
    if block:
        libc.madvise(block - block % mmap.PAGESIZE, block_bytes, mmap.MADV_HUGEPAGE)
    libc.free(block)
    libc.free(hole)
    try:
        yield
    finally:
        libc.free(fence)
        for setting, default in _DEFAULTS.items():
            libc.mallopt(setting, default)
        hand_back()
