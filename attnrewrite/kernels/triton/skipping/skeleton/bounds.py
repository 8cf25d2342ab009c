"""The table that holds the least and the greatest value of each of a mask's terms in each cell.

It has two lines for each term. A line holds the cells of the queries and of the keys, each padded to whole groups, and
then the groups of both.
"""

import triton
import triton.language as tl

from ...skeleton.constants import GROUP

BEYOND = tl.constexpr(2**62)


@triton.jit
def note(Table: tl.tensor, term: tl.constexpr, values: tl.tensor, real: tl.tensor, where: tl.tuple) -> None:
    group, groups = where
    values, beyond = tl.cast(values, tl.int64), tl.full([1, 1], BEYOND, tl.int64)
    least, greatest = tl.min(tl.where(real, values, beyond), 1), tl.max(tl.where(real, values, -beyond), 1)
    pitch = groups * (GROUP + 1)
    Table += 2 * term * pitch
    tl.store(Table + group * GROUP + tl.arange(0, GROUP), least)
    tl.store(Table + groups * GROUP + group, tl.min(least, 0))
    tl.store(Table + pitch + group * GROUP + tl.arange(0, GROUP), greatest)
    tl.store(Table + pitch + groups * GROUP + group, tl.max(greatest, 0))
