"""Looks at what is done with an attention's output."""

from __future__ import annotations

from typing import Any

from torch import fx

from ..capture import Program, calls
from ..capture.calls import example
from ..compat.fakes import is_plain
from ..compat.symbols import hint
from .lifting import views
from .lifting.digits import Axis

PERMUTES = {"transpose", "permute", "swapaxes", "swapdims", "movedim", "moveaxis"}
COMPACTORS = {"contiguous", "reshape", "flatten"}


def wanted_order(program: Program, site: fx.Node) -> tuple[int, ...]:
    """The order in memory for the output's dimensions.

    That is eager's, unless the output is only permuted and then copied: written in that order, it needs no copy.
    """
    value = example(site)
    eager = tuple(sorted(range(value.ndim), key=lambda dim: -hint(value.stride(dim))))
    order, node = tuple(range(value.ndim)), site
    while len(readers := calls.data_users(node)) == 1:
        name = calls.name_of(readers[0])
        if name in COMPACTORS:
            copied = program.storage(readers[0]) is not program.storage(site)
            edited = program.writers(readers[0], after=readers[0])  # which would then hit the kernel's saved output
            return order if copied and not edited and _is_contiguous(example(readers[0])) else eager
        if name not in PERMUTES or not views.is_view(node := program.lower(readers[0])):
            break
        marks = tuple((Axis(2),) for _ in order)
        source = views.source_index(node, marks)
        assert source is not None
        order = tuple(order[source.index(mark)] for mark in marks)
    return eager


def _is_contiguous(value: Any) -> bool:
    if not is_plain(value):
        return False
    strides = [hint(stride) for stride, size in zip(value.stride(), value.shape, strict=True) if hint(size) != 1]
    return strides == sorted(strides, reverse=True)
