"""Turns a tile map into the order in which each program visits its tiles."""

import triton
import triton.language as tl

CHUNK = tl.constexpr(128)


@triton.jit
def tile_kinds(
    Map: tl.tensor, strides: tl.tuple, block: tl.tensor, tiles: tl.tensor,
    own_length: tl.tensor, other_length: tl.tensor, OWN: tl.constexpr, OTHER: tl.constexpr, CELL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Which of these tiles are full, and which partial. A tile may cover several cells, or a part of one."""
    live, full = tiles < 0, (tiles + 1) * OTHER <= other_length
    for own in tl.static_range((OWN + CELL - 1) // CELL):
        for other in tl.static_range((OTHER + CELL - 1) // CELL):
            row, columns = block * OWN // CELL + own, tiles * OTHER // CELL + other
            inside = (row * CELL < own_length) & (columns * CELL < other_length) & (tiles * OTHER < other_length)
            code = tl.load(Map + row * strides[2] + columns * strides[3], inside, 0)
            live |= code > 0
            full &= (code == 2) | ~inside
    return full.to(tl.int32), (live & ~full).to(tl.int32)


@triton.jit
def order_kernel(
    Map: tl.tensor, Order: tl.tensor, strides: tl.tuple, own_length: tl.tensor, other_length: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, CELL: tl.constexpr,
) -> None:  # fmt: skip
    blocks, count = tl.cdiv(own_length, OWN), tl.cdiv(other_length, OTHER)
    block = tl.program_id(0) % blocks
    Map += (tl.program_id(0) // blocks).to(tl.int64) * strides[1]
    Order += tl.program_id(0).to(tl.int64) * (count + 2)
    fulls, partials = 0, 0
    for start in range(0, count, CHUNK):
        full, partial = tile_kinds(
            Map, strides, block, start + tl.arange(0, CHUNK), own_length, other_length, OWN, OTHER, CELL
        )
        fulls += tl.sum(full)
        partials += tl.sum(partial)
    tl.store(Order, fulls)
    tl.store(Order + 1, fulls + partials)
    fulls_before, partials_before = 0, 0
    for start in range(0, count, CHUNK):
        tiles = start + tl.arange(0, CHUNK)
        full, partial = tile_kinds(Map, strides, block, tiles, own_length, other_length, OWN, OTHER, CELL)
        full_rank, partial_rank = fulls_before + tl.cumsum(full, 0), partials_before + tl.cumsum(partial, 0)
        empty_place = fulls + partials + tiles - full_rank - partial_rank
        place = tl.where(full > 0, full_rank - 1, tl.where(partial > 0, fulls + partial_rank - 1, empty_place))
        tl.store(Order + 2 + place, tiles, tiles < count)
        fulls_before += tl.sum(full)
        partials_before += tl.sum(partial)
