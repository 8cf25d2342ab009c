"""The calls of NATTEN, on any device: `from attnrewrite.functional.natten import na2d`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .general import attention
from .merging import merged
from .neighborhood import neighborhood_attention

__all__ = ["na1d", "na2d", "na3d"]
PerAxis = int | Sequence[int]


def _call_for(rank: int) -> Callable[..., Any]:
    def call(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kernel_size: PerAxis,
        stride: PerAxis | None = 1,
        dilation: PerAxis | None = 1,
        is_causal: bool | Sequence[bool] | None = False,
        scale: float | None = None,
        additional_keys: Tensor | None = None,
        additional_values: Tensor | None = None,
        attention_kwargs: dict[str, Any] | None = None,
        backend: str | None = None,
        q_tile_shape: Sequence[int] | None = None,
        kv_tile_shape: Sequence[int] | None = None,
        backward_q_tile_shape: Sequence[int] | None = None,
        backward_kv_tile_shape: Sequence[int] | None = None,
        backward_kv_splits: Sequence[int] | None = None,
        backward_use_pt_reduction: bool = False,
        run_persistent_kernel: bool = True,
        kernel_schedule: str | None = None,
        torch_compile: bool = False,
        return_lse: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`neighborhood_attention` on `[batch, *grid, heads, dim]`, with NATTEN's signature.

        Every query also sees the `additional_keys`, which are `[batch, tokens, heads, dim]`. The arguments from
        `attention_kwargs` to `torch_compile` set up NATTEN's own kernels, and must keep their defaults.
        """
        changed = {
            "attention_kwargs": bool(attention_kwargs),
            "backend": backend is not None,
            "q_tile_shape": q_tile_shape is not None,
            "kv_tile_shape": kv_tile_shape is not None,
            "backward_q_tile_shape": backward_q_tile_shape is not None,
            "backward_kv_tile_shape": backward_kv_tile_shape is not None,
            "backward_kv_splits": backward_kv_splits is not None,
            "backward_use_pt_reduction": backward_use_pt_reduction,
            "run_persistent_kernel": not run_persistent_kernel,
            "kernel_schedule": kernel_schedule is not None,
            "torch_compile": torch_compile,
        }
        if names := [name for name, is_set in changed.items() if is_set]:
            raise NotImplementedError(f"leave out {', '.join(names)}: only NATTEN's own kernels have such a setting")
        if isinstance(query, Tensor) and query.ndim != rank + 3:
            raise ValueError(f"na{rank}d takes [batch, {rank} grid axes, heads, dim], not {tuple(query.shape)}")
        window = kernel_size, 1 if stride is None else stride, 1 if dilation is None else dilation, is_causal or False
        scale = scale or None  # NATTEN reads 0 as the default
        if additional_keys is None and additional_values is None:
            return neighborhood_attention(query, key, value, *window, scale=scale, return_lse=return_lse)
        if not isinstance(additional_keys, Tensor) or not isinstance(additional_values, Tensor):
            raise ValueError("additional_keys and additional_values must both be tensors, or both None")
        near, near_lse = neighborhood_attention(query, key, value, *window, scale=scale, return_lse=True)
        _check_additional("additional_keys", additional_keys, key)
        _check_additional("additional_values", additional_values, value)
        if additional_keys.size(1) == 0 and additional_values.size(1) == 0:
            return (near, near_lse) if return_lse else near
        far, far_lse = attention(
            query.flatten(1, rank), additional_keys, additional_values, scale=scale, return_lse=True
        )
        out, lse = merged(near, near_lse, far.view(near.shape), far_lse.view(near_lse.shape))
        return (out, lse) if return_lse else out

    call.__name__ = call.__qualname__ = f"na{rank}d"
    return call


def _check_additional(name: str, x: Tensor, own: Tensor) -> None:
    if x.ndim != 4 or x.size(0) != own.size(0) or x.shape[2:] != own.shape[-2:]:
        raise ValueError(
            f"{name} must be [{own.size(0)}, tokens, {own.size(-2)}, {own.size(-1)}], not {tuple(x.shape)}"
        )


na1d, na2d, na3d = _call_for(1), _call_for(2), _call_for(3)
