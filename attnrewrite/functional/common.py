"""The checks that direct calls share."""

from __future__ import annotations

import math
import numbers

import torch
from torch import Tensor

from ..compat.autograd import in_func_transform
from ..compat.tensors import assert_async
from ..compat.wrappers import of_all_samples
from ..runtime.numbers import Number
from ..runtime.plans import Buffer
from ..spec import DTYPES


def checked(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, may_lack_tokens: bool = False, paged: bool = False
) -> tuple[Tensor, Tensor, Tensor, float]:
    """The tensors in autocast's dtype, if that is on, and a positive scale."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor) or x.layout != torch.strided or x.dtype not in DTYPES:
            found = f"{x.dtype} with layout {x.layout}" if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"{name} must be a dense float32, float16 or bfloat16 tensor, not {found}")
        if x.ndim < 2 or math.prod(x.shape[int(may_lack_tokens) :]) == 0:
            raise ValueError(f"{name} needs two or more dimensions and none of size 0, but has shape {tuple(x.shape)}")
    if not query.device == key.device == value.device:
        raise ValueError(f"query, key and value are on {query.device}, {key.device} and {value.device}")
    if query.is_meta:
        raise ValueError("query, key and value are on the meta device")
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(f"query, key and value have the dtypes {query.dtype}, {key.dtype} and {value.dtype}")
    if paged and key.ndim != 4:
        raise ValueError(f"with a page table, key must be [pages, page size, heads, dim], not {tuple(key.shape)}")
    if key.shape[:-1] != value.shape[:-1] or not (paged or query.ndim == key.ndim) or query.size(-1) != key.size(-1):
        raise ValueError(f"{shapes(query, key, value)} do not fit together")
    if scale is None:
        return query, key, value, 1 / math.sqrt(query.size(-1))
    check_finite("scale", scale)
    return (query, key, value, float(scale)) if scale > 0 else (query * scale, key, value, 1.0)


def shapes(query: Tensor, key: Tensor, value: Tensor) -> str:
    return f"query {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"


def check_heads(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise ValueError(f"the {kv_heads} key heads do not divide the {heads} query heads")


def check_finite(name: str, number: float) -> None:
    if not isinstance(number, numbers.Real) or not -math.inf < float(number) < math.inf:
        raise ValueError(f"{name} must be a finite number, not {number!r}")


def check_dropout(name: str, rate: float) -> None:
    if not isinstance(rate, int | float) or not 0 <= rate < 1:
        raise ValueError(f"{name} must be at least 0 and less than 1, not {rate!r}")


def check_count(name: str, value: int, least: int) -> None:
    if not isinstance(value, int | torch.SymInt | Number) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def check_integers(name: str, x: Tensor, device: torch.device) -> None:
    if not isinstance(x, Tensor | Buffer) or x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be an int32 or int64 tensor, not {x.dtype if isinstance(x, Tensor) else type(x)}")
    if x.ndim != 1 or x.device != device:
        raise ValueError(f"{name} must have one dimension and be on {device}, not {tuple(x.shape)} on {x.device}")


def check_offsets(name: str, x: Tensor, device: torch.device) -> None:
    check_integers(name, x, device)
    if x.size(0) < 2:
        raise ValueError(f"{name} needs one entry more than there are sequences, but has {x.size(0)}")


def check_floats(name: str, x: Tensor, device: torch.device) -> None:
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.dtype not in (*DTYPES, torch.float64):
        found = f"{x.dtype} with layout {x.layout}" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a dense floating-point tensor, not {found}")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, and the query on {device}")


def require(holds: Tensor, complaint: str) -> None:
    """On a GPU and in traced code it is an assertion on the device, so that the host does not wait."""
    holds = of_all_samples(holds).all() if in_func_transform() else holds
    if torch.compiler.is_dynamo_compiling() or type(holds) is not Tensor or holds.device.type != "cpu":
        assert_async(holds, complaint)
    elif not holds:
        raise ValueError(complaint)


def without_tokens(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Zeros that stay in the graph of all three `[tokens, heads, dim]`."""
    return (q[:0].sum() + k[:0].sum() + v[:0].sum()).to(q.dtype).expand(*q.shape[:2], v.size(-1)).contiguous()
