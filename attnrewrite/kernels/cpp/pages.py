"""A large result is fresh memory in every call, and faulting it in page by page can take a fifth of the time."""

from __future__ import annotations

import ctypes
import mmap

from torch import Tensor

LARGE = 2**25  # bytes; from here on glibc maps each allocation apart, so the advice ends with the tensor


def prefer_huge_pages(x: Tensor) -> None:
    """Advice to Linux, which may ignore it. The tensor must fill its memory without gaps."""
    if x.nbytes >= LARGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -x.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(x.data_ptr() + skipped), ctypes.c_size_t(x.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
