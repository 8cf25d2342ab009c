"""Where threads add the gradients of learned tensors, so that they never race and always add in the same order."""

from __future__ import annotations

import torch
from torch import Tensor

from ...spec import AttentionSpec
from ...spec.expr import BATCH, HEAD, QUERY, Expr, find
from .printer import key_axis

MAX_COPIED = 2**16  # elements
CHUNKS_PER_THREAD = 4
SPLITS = {"splits_batch": BATCH, "splits_heads": HEAD, "splits_queries": QUERY}


class LearnedSums:
    """Each chunk of the work has its own copy of a small tensor. A large one is shared, and limits how work is split.

    Tables are summed in float64, since one element may take millions of terms.
    """

    def __init__(self, spec: AttentionSpec, totals: dict[int, Tensor]) -> None:
        self.totals, self.tensors = totals, list[Tensor]()
        chunks = CHUNKS_PER_THREAD * torch.get_num_threads()
        self.fields = {"learns": len(totals), "chunks": 0, **dict.fromkeys(SPLITS, 1)}
        for slot, total in totals.items():
            loads = [x for x in find("load", spec.score, spec.gate) if x.value == slot]
            is_matrix = all(QUERY in x.args and key_axis(x) not in (None, x.args.index(QUERY)) for x in loads)
            dtype = torch.float32 if is_matrix else torch.float64
            if total.numel() <= MAX_COPIED:
                self.fields["chunks"] = chunks
                self.tensors.append(total.new_zeros((chunks, *total.shape), dtype=dtype))
            else:
                self.fields |= {name: 0 for name, axis in SPLITS.items() if not _separates(axis, loads)}
                self.tensors.append(total.to(dtype).expand(chunks, *total.shape))

    def finish(self) -> None:
        for total, copies in zip(self.totals.values(), self.tensors, strict=True):
            total.copy_(copies.sum(0) if total.numel() <= MAX_COPIED else copies[0])


def _separates(axis: Expr, loads: list[Expr]) -> bool:
    """Whether different positions on the axis never read the same element."""
    return any(all(index is axis for index in indices) for indices in zip(*(x.args for x in loads), strict=True))
