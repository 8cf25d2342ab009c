"""The one operator of ours that a rewritten file holds. Its schema is a stored format, and must not change.

It names no kernel. That is chosen where it runs, for the device, the shapes and the gradients of each call.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..compat.dynamo import add_to_cache_key
from ..compat.fakes import PLAIN_TENSORS
from ..files import fingerprint
from ..kernels import Target
from ..planning.dispatch import attend
from ..planning.options import kernel_names, pinned_kernels
from ..runtime.calls import allocate_output
from ..runtime.library import LIBRARY
from ..runtime.provider import has_backward
from ..runtime.snapshots import snapshot
from ..spec import DTYPES, AttentionSpec, Operands, parse
from ..spec.expr import FEATURE, find
from ..spec.products import holds_products

LIBRARY.define(
    "stored_attention(Tensor q, Tensor k, Tensor v, Tensor? sink, Tensor[] tensors, SymInt[] sizes, str spec, "
    "str kernel, str exclude, bool heads_last) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
OPERATOR = torch.ops.attnrewrite.stored_attention.default
outline_only = ContextVar("outline_only", default=False)


@contextmanager
def in_outline() -> Iterator[None]:
    """Meanwhile, the operators of a rewritten program only allocate their output."""
    token = outline_only.set(True)
    try:
        yield
    finally:
        outline_only.reset(token)


@lru_cache(maxsize=1024)
def _checked(text: str, ranks: tuple[int, ...], dtypes: tuple[torch.dtype, ...], sizes: int) -> AttentionSpec:
    spec = parse(text)
    if spec.pages:
        raise ValueError("a stored attention cannot read pages")
    if any(holds_products(x) or x.uses(FEATURE) for x in spec.all_formulas):
        raise ValueError("a stored attention cannot compute further products")
    loads = find("load", *spec.all_formulas)
    loads_fit = all(ranks[x.value :][:1] == (len(x.args),) for x in loads)
    if not loads_fit or any(x.value >= sizes for x in find("size", *spec.all_formulas)):
        raise ValueError(f"the attention spec does not fit its {len(ranks)} tensors and {sizes} sizes")
    for x in loads:
        if (x.kind == "float") != dtypes[x.value].is_floating_point:
            raise TypeError(f"an attention was exported with a mask or bias of {x.kind}s, and gets {dtypes[x.value]}")
    return spec


def _run(*arguments: Any) -> Tensor:
    operands, (text, kernel, exclude, heads_last) = Operands(*arguments[:6]), arguments[6:]
    ranks, dtypes = tuple(x.ndim for x in operands.tensors), tuple(x.dtype for x in operands.tensors)
    spec = _checked(text, ranks, dtypes, len(operands.sizes))
    if others := [x.dtype for x in operands[:3] if x.dtype not in DTYPES]:
        raise TypeError(f"a rewritten attention takes float32, float16 and bfloat16, and not {others[0]}")
    if len({x.dtype for x in operands[:3]}) > 1 and torch.is_autocast_enabled(operands.q.device.type):
        dtype = torch.get_autocast_dtype(operands.q.device.type)  # the caller's, which the program does not know of
        operands = operands._replace(q=operands.q.to(dtype), k=operands.k.to(dtype), v=operands.v.to(dtype))
    outline = allocate_output(*operands[:3], heads_last)
    if (sink := operands.sink) is not None and (sink.shape, sink.dtype) != (outline.shape[:3], torch.float32):
        raise ValueError(f"a sink of shape {tuple(sink.shape)} and {sink.dtype} does not fit {tuple(outline.shape)}")
    if outline_only.get():
        return outline
    if type(operands.q) not in PLAIN_TENSORS:  # torch 2.11 denies here that it is compiling
        add_to_cache_key(" ".join((fingerprint(), *pinned_kernels())))
    if operands.q.numel() == 0 or operands.k.numel() == 0:
        return outline.zero_().add_(sum(x[:0].sum() for x in operands[:3]))  # which keeps it in their graph
    names = kernel_names("the file", exclude.split()), kernel_names("the file", kernel.split())
    if has_backward(operands):  # the file does not say whether the original kept these, or copies such as `q * scale`
        operands = operands._replace(q=snapshot(operands.q), k=snapshot(operands.k), v=snapshot(operands.v))
    with torch.autocast(outline.device.type, enabled=False):
        (out,) = attend(spec, operands, heads_last, False, *names)
    return out.transpose(1, 2).contiguous().transpose(1, 2) if heads_last else out.contiguous()


LIBRARY.impl("stored_attention", _run, "CompositeImplicitAutograd")
LIBRARY.impl("stored_attention", _run, "FuncTorchBatchedDecomposition")


@dataclass(frozen=True)
class Stored:
    """Replaces a site with the stored operator, which keeps the options `kernel` and `exclude` for later."""

    kernel: tuple[str, ...]
    exclude: tuple[str, ...]
    takes_snapshots = True
    writes_a_spare_output = False
    reads_half_sinks = False

    def keeps_output(self, spec: AttentionSpec, operands: Operands) -> bool:
        return False  # the operator itself copies an output that its kernel keeps

    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> Tensor:
        with in_outline():  # planning now would be for this machine
            return OPERATOR(*operands, spec.text, " ".join(self.kernel), " ".join(self.exclude), heads_last)
