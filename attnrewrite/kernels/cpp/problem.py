"""The arguments of a pass, as `skeleton/problem.h` lays them out."""

from __future__ import annotations

from ctypes import Structure, c_double, c_int64, c_void_p
from enum import IntEnum

import torch
from torch import Tensor

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
VIEWS = "q k v out stats sink key_norm grad lse_grad dq dk dv dsink q_pairs k_pairs"
POINTERS = "query_offsets key_offsets env formulas parallel_for"
INTEGERS = (
    "batch heads kv_heads queries keys dim value_dim low high threads seed counts_padding "
    "learns chunks splits_batch splits_heads splits_queries"
)
FLOATS = "dropout padding underflow"


class Statistic(IntEnum):
    PEAK = 0
    TOTAL = 1
    REVISITED = 2


class View(Structure):
    _fields_ = (("data", c_void_p), ("dtype", c_int64), ("strides", c_int64 * 4))

    @staticmethod
    def of(x: Tensor, jagged: bool) -> View:
        """Jagged sequences all lie in the first batch."""
        return View(x.data_ptr(), DTYPES[x.dtype], (0 if jagged else x.stride(0), *x.stride()[1:]))


class Problem(Structure):
    _fields_ = tuple(
        (name, kind)
        for names, kind in ((VIEWS, View), (POINTERS, c_void_p), (INTEGERS, c_int64), (FLOATS, c_double))
        for name in names.split()
    )
