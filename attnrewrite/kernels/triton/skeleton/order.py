"""Turns classified cells into the two listings of a tile map. `tile_map.py` describes them."""

import triton
import triton.language as tl

CHUNK = tl.constexpr(128)


@triton.jit
def cell_kinds(Line: tl.tensor, step: tl.tensor, cells: tl.tensor, length: tl.tensor, CELL: tl.constexpr) -> tl.tuple:
    """Which of these cells are full, and which partial. One that reaches past the end is never full."""
    code = tl.load(Line + cells.to(tl.int64) * step, cells * CELL < length, 0)
    full = (code == 2) & ((cells + 1) * CELL <= length)
    return full.to(tl.int32), ((code > 0) & ~full).to(tl.int32)


@triton.jit
def write_listing(
    Listing: tl.tensor, Line: tl.tensor, step: tl.tensor, length: tl.tensor, CELL: tl.constexpr
) -> None:  # fmt: skip
    count = tl.cdiv(length, CELL)
    fulls, partials = 0, 0
    for start in range(0, count, CHUNK):
        full, partial = cell_kinds(Line, step, start + tl.arange(0, CHUNK), length, CELL)
        fulls += tl.sum(full)
        partials += tl.sum(partial)
    tl.store(Listing, fulls)
    tl.store(Listing + 1, fulls + partials)
    tl.store(Listing + 2 + count, 0)
    fulls_before, partials_before = 0, 0
    for start in range(0, count, CHUNK):
        cells = start + tl.arange(0, CHUNK)
        full, partial = cell_kinds(Line, step, cells, length, CELL)
        full_rank, partial_rank = fulls_before + tl.cumsum(full, 0), partials_before + tl.cumsum(partial, 0)
        empty_place = fulls + partials + cells - full_rank - partial_rank
        place = tl.where(full > 0, full_rank - 1, tl.where(partial > 0, fulls + partial_rank - 1, empty_place))
        tl.store(Listing + 2 + place, cells, cells < count)
        fulls_before += tl.sum(full)
        partials_before += tl.sum(partial)


@triton.jit(do_not_specialize=["queries", "keys"])
def order_kernel(
    Cells: tl.tensor, ByQuery: tl.tensor, ByKey: tl.tensor, queries: tl.tensor, keys: tl.tensor, CELL: tl.constexpr
) -> None:
    """One program for each row of cells, and one for each column."""
    down, across = tl.maximum(tl.cdiv(queries, CELL), 2), tl.maximum(tl.cdiv(keys, CELL), 2)
    pair, line = (tl.program_id(0) // (down + across)).to(tl.int64), tl.program_id(0) % (down + across)
    if line < down:
        row = pair * down + line
        write_listing(ByQuery + row * (tl.cdiv(keys, CELL) + 3), Cells + row * across, 1, keys, CELL)
    else:
        listing = ByKey + (pair * across + line - down) * (tl.cdiv(queries, CELL) + 3)
        write_listing(listing, Cells + pair * down * across + line - down, across, queries, CELL)
