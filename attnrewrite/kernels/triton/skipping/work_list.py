"""The work list: which block of which jagged sequence each program takes. It is made on the device, for one pass.

It is an int32 tensor with a row for each block, longest sequences first. A row holds the fields of `Entry`, then a
listing as in `tile_map.py`. Tokens that take no part get blocks with empty listings, which write zeros. Invalid offsets
fail an assertion on the device.
"""

from __future__ import annotations

import torch

from ....runtime.numbers import greatest, least
from ....runtime.plans import Buffer
from ....spec.jagged import MAX_TOKENS
from ..arguments import Entry
from ..codegen.attention import Variant
from ..codegen.build import build
from ..codegen.work_list import work_list_source
from ..device import cdiv, never_zero
from ..problem import Problem
from ..shapes import room_for

PROGRAMS = 2048  # that share the listing, unless there are more sequences
ASSERTING = {"debug": True, "sanitize_overflow": False}  # Triton keeps our assertion, and adds none of its own


def add_work_list(problem: Problem, variant: Variant, rows: int) -> Buffer:
    """For blocks of so many rows, on the side that the problem's programs own."""
    (batch, _, *limits), side, (q, k) = problem.extents, problem.side, problem.operands[:2]
    if not all(problem.draft.is_within(x.size(2), MAX_TOKENS) for x in (q, k)):
        raise ValueError(f"attnrewrite's Triton kernel takes up to {MAX_TOKENS:,} tokens")
    tokens, room = (q, k)[side].size(2), room_for(len(Entry) + cdiv(limits[1 - side], variant.cell))
    gaps = 2 + least(batch, tokens // (limits[side] + 1))
    table = problem.draft.new_scratch((tokens // rows + batch + gaps, room), torch.int32)
    shares = greatest(1, least(cdiv(never_zero(limits[side]), rows), PROGRAMS // never_zero(batch)))
    arguments = {"Table": table, "inputs": problem.inputs, "queries": q.size(2), "keys": k.size(2), "batch": batch}
    arguments |= {"shares": shares, "room": room, "SIDE": side, "OWN": rows}
    kernels = build(work_list_source(variant), "skipping.skeleton.work_list")
    problem.draft.launch(kernels, "work_list_kernel", (batch + 1) * shares, arguments, False, num_warps=1, **ASSERTING)
    return table
