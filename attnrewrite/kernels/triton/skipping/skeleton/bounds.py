"""The table that holds the least and the greatest value of each of a mask's terms in each cell.

It has two lines for each term. A line holds the cells of the queries and of the keys, each padded to whole groups, and
then the groups of both.
"""

import triton
import triton.language as tl

from ...arguments import Inputs
from ...skeleton.constants import CELL, GROUP, SIDES_OF_TERMS, TERMS
from ...skeleton.formulas import place, term

BEYOND = tl.constexpr(2**62)
STEP = tl.constexpr(8)  # tokens of a cell at once. Reducing over all of them would take thousands of shuffles


@triton.jit
def note_terms(
    Table: tl.tensor, first_cell: tl.tensor, group: tl.tensor, groups: tl.tensor, b: tl.tensor, h: tl.tensor,
    inputs: Inputs, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Those of one side, for the group of cells from `first_cell` on."""
    starts, pitch = (first_cell + tl.arange(0, GROUP)[:, None]) * CELL, groups * (GROUP + 1)
    for n in tl.static_range(TERMS):
        if SIDES_OF_TERMS[n] == SIDE:
            least, greatest = tl.full([GROUP, STEP], BEYOND, tl.int64), tl.full([GROUP, STEP], -BEYOND, tl.int64)
            for offset in tl.static_range(0, CELL, STEP):
                tokens = place(starts, offset + tl.arange(0, STEP)[None, :], SIDE)
                values, real = tl.cast(term(b, h, tokens, inputs, n), tl.int64), tokens.token < inputs.lengths[SIDE]
                least = tl.where(real, tl.minimum(least, values), least)
                greatest = tl.where(real, tl.maximum(greatest, values), greatest)
            least, greatest, Line = tl.min(least, 1), tl.max(greatest, 1), Table + 2 * n * pitch
            tl.store(Line + group * GROUP + tl.arange(0, GROUP), least)
            tl.store(Line + groups * GROUP + group, tl.min(least, 0))
            tl.store(Line + pitch + group * GROUP + tl.arange(0, GROUP), greatest)
            tl.store(Line + pitch + groups * GROUP + group, tl.max(greatest, 0))
