"""Launches the CSR kernels of `portable/skeleton/csr.py`."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from ...runtime.calls import Call, Gradients
from ...runtime.plans import Buffer, LaunchPlan, LaunchPlans
from ...spec import masks
from ...spec.pairs import Pairs
from .architectures import new_draft
from .arguments import ListingStrides, Strides
from .codegen.build import build
from .codegen.source import dropout_constants, module
from .copies import readable
from .launch import KernelDraft
from .layout import ALIGNMENT, Unspecialised, needs_wide_offsets, strides_with
from .shapes import Pass

STEP_BYTES = 2048  # of one tensor, that a program gathers in one step
KERNELS = {"forward": "forward_kernel", "query_grad": "query_grad_kernel", "key_grad": "key_grad_kernel"}
Launcher = Callable[[Pass, list[Buffer], Mapping[str, Buffer]], None]


def forward(call: Call, by_query: Pairs, out: Tensor, stats: Tensor) -> None:
    _run(_forward, call, by_query, out, stats)


def backward(
    call: Call, by_query: Pairs, by_key: Pairs, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients
) -> None:
    _run(_backward, call, by_query, by_key, out, stats, grad, *into[:3])


def _forward(launch: Launcher, by_query: list[Buffer], out: Buffer, stats: Buffer) -> None:
    launch("forward", by_query, {"Out": out, "Stats": stats})


def _backward(launch: Launcher, by_query: list[Buffer], by_key: list[Buffer], *tensors: Buffer) -> None:
    out, stats, grad, dq, dk, dv = tensors
    shared = {"DOut": readable(grad), "Stats": stats.contiguous(), "Delta": stats.new_empty(dq.shape[:3])}
    launch("query_grad", by_query, shared | {"Out": readable(out), "DQ": dq})
    launch("key_grad", by_key, shared | {"DK": dk, "DV": dv})


def _run(describe: Callable[..., None], call: Call, *rest: Any) -> None:
    (scale_bits,) = struct.unpack("i", struct.pack("f", masks.plain_scale(call.spec)))
    _plans(describe, call.spec.dropout)(call.operands[:3], call.seed, scale_bits, *rest)


@lru_cache(maxsize=256)
def _plans(describe: Callable[..., None], dropout: float) -> LaunchPlans:
    def bind(arguments: Sequence[Any], exact: bool) -> LaunchPlan:
        with new_draft(arguments, arguments[0][0].device, exact) as draft:
            (q, k, v), seed, scale_bits, *rest = draft.arguments
            given = {"Q": readable(q), "K": readable(k), "V": readable(v), "Seed": seed, "heads": q.size(1)}
            numbers = {"scale_bits": scale_bits, "queries": q.size(2), "keys": k.size(2)}
            given |= {"group": q.size(1) // k.size(1)} | {name: Unspecialised(n) for name, n in numbers.items()}
            describe(partial(_launch, draft, given, (int(q.size(3)), int(v.size(3))), dropout), *rest)
        return draft.plan([])

    return LaunchPlans(bind)


def _launch(
    draft: KernelDraft,
    common: dict[str, Any],
    dims: tuple[int, int],
    dropout: float,
    which: Pass,
    pairs: list[Buffer],
    tensors: Mapping[str, Buffer],
) -> None:
    given, (offsets, indices) = common | dict(tensors), pairs
    matrices = {name: x for name, x in given.items() if isinstance(x, Buffer) and x.ndim == 4 and name != "Stats"}
    blocks = [max(ALIGNMENT, 1 << (n - 1).bit_length()) for n in dims]
    constants = dict(zip(("DIM", "VALUE_DIM", "DIM_BLOCK", "VALUE_BLOCK"), (*dims, *blocks), strict=True))
    constants |= {"ALIGNMENT": ALIGNMENT, "WIDE": needs_wide_offsets([*matrices.values(), *pairs])}
    given |= {f"{name.lower()}_strides": Strides(*x.strides) for name, x in matrices.items()}
    given |= {"Offsets": offsets, "Indices": indices, "offset_strides": ListingStrides(*strides_with(offsets, 0))}
    given["STEP"] = max(2, min(32, STEP_BYTES // (max(blocks) * given["Q"].itemsize)))
    batch, heads, rows, _ = given["K" if which == "key_grad" else "Q"].shape
    kernels = build(module(constants | dropout_constants(dropout), None, []), "portable.skeleton.csr")
    draft.launch(kernels, KERNELS[which], batch * heads * rows, given, num_warps=1)
