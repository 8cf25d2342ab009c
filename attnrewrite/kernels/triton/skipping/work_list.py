"""The work list: which block of which jagged sequence each program takes. It is made on the device, for one pass.

It is an int32 tensor with a row for each block, longest sequences first. A row holds the fields of `Entry`, then a
listing as in `tile_map.py`. Tokens that take no part get blocks with empty listings, which write zeros. Invalid offsets
fail an assertion on the device.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ....spec import AttentionSpec
from ....spec.intervals import bounds_by_corners
from ....spec.jagged import MAX_TOKENS
from ..codegen.printer import Printer, Slots
from ..codegen.source import branch, define
from ..device import cdiv
from ..launch import Launch
from ..layout import PITCH
from ..shapes import SHORT_LINE, room_for
from .tiling import tiling_of

PROGRAMS = 2048  # that share the listing, unless there are more sequences
ASSERTING = {"debug": True, "sanitize_overflow": False}  # Triton keeps our assertion, and adds none of its own


class Entry(IntEnum):
    BATCH = 0
    FIRST = 1  # the block's first position in its sequence
    QUERY_START = 2
    KEY_START = 3
    QUERIES = 4  # with `KEYS` zero too in a row that is left over
    KEYS = 5


def source(spec: AttentionSpec, slots: Slots) -> tuple[dict[str, Any], list[str]]:
    """The constants and functions that `skeleton/work_list.py` needs."""
    if spec.jagged is None:
        return {"JAGGED": False, "PADDING_COUNTS": False}, []
    constants = {
        "JAGGED": True,
        "PADDING_COUNTS": spec.jagged.padding is not None,
        "PADDING": spec.jagged.padding or 0.0,
    }
    constants |= {f"ENTRY_{x.name}": x.value for x in Entry} | {"ENTRY": len(Entry), "SHORT_LINE": SHORT_LINE}
    constants |= {"TIGHT_QUERIES": spec.jagged.queries.tight, "TIGHT_KEYS": spec.jagged.keys.tight}
    constants |= {"UNCUT_QUERIES": spec.jagged.queries.uncut, "UNCUT_KEYS": spec.jagged.keys.uncut}
    starts = []
    for side in spec.jagged.sides:
        emit = Printer(slots, False, {})
        start = emit(side.start)
        starts.append([*emit.lines, f"result = tl.cast({start}, tl.int64)"])
    emit, tiling = Printer(slots, False, {}), tiling_of(spec)
    verdicts = ", ".join(f"{emit(x)} & (first_i + first_j >= 0)" for x in bounds_by_corners(tiling.live, tiling.full))
    return constants, [
        define("start_of(b, env, SIDE: tl.constexpr)", [*branch("SIDE == 0", *starts), "return result"]),
        define("judge_block(b, first_i, last_i, first_j, last_j, env)", [*emit.lines, f"return {verdicts}"]),
    ]


class WorkList:
    """For blocks of `rows` queries (side 0) or keys (side 1)."""

    def __init__(
        self, kernels: SimpleNamespace, extents: Sequence[int], side: int, rows: int, device: torch.device
    ) -> None:
        self.batch, self.limit, self.side, self.rows = extents[0], extents[2 + side], side, rows
        self.room = room_for(len(Entry) + cdiv(extents[3 - side], kernels.CELL.value))
        shares = max(1, min(cdiv(self.limit, rows), PROGRAMS // self.batch))
        self._fixed = self.batch, shares, self.room, side, rows, kernels.DIGEST
        self._launch = Launch(kernels.work_list_kernel, device, (self.batch + 1) * shares, num_warps=1, **ASSERTING)

    def __call__(self, q: Tensor, k: Tensor, env: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
        """The list, and `env` with the pitch of the statistics appended."""
        tokens = q.size(2), k.size(2)
        if max(tokens) > MAX_TOKENS:
            raise ValueError(f"attnrewrite's Triton kernel takes up to {MAX_TOKENS:,} tokens, not {max(tokens):,}")
        gaps = 2 + min(self.batch, tokens[self.side] // (self.limit + 1))
        table = q.new_empty((tokens[self.side] // self.rows + self.batch + gaps, self.room), dtype=torch.int32)
        self._launch(table, env, *tokens, len(table), *self._fixed)
        return table, (*env, cdiv(tokens[0], PITCH) * PITCH)
