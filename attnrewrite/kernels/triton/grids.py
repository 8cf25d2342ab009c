"""How each scheme deals a problem out to programs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .device import cdiv, multiprocessors
from .problem import Problem
from .shapes import CELL, Scheme, Tile

WAVE_BYTES = 2**24  # what the heads that run together may stream: a third of an H100's L2 cache
SHARED_MEMORY = 228 * 1024  # of a Hopper multiprocessor
MIN_CHUNK, MAX_CHUNKS = 4, 64


class Grid(NamedTuple):
    programs: int
    numbers: tuple[int, ...]  # the kernel's arguments that follow the band
    scratch: int = 0  # float32 elements
    counters: int = 0


def _blocks(problem: Problem, tile: Tile) -> Grid:
    batch, heads, queries, keys = problem.extents
    row_bytes = sum(problem.widths) * problem.matrices[0].dtype.itemsize
    if problem.side:
        pairs, streamed_bytes = batch * heads // problem.group, queries * problem.group * row_bytes
    else:
        pairs, streamed_bytes = batch * heads, keys * row_bytes // problem.group
    programs = pairs * cdiv(problem.own_length, tile.own)
    waves = max(1 + pairs * streamed_bytes // WAVE_BYTES, cdiv(programs, tile.wave or programs))
    return Grid(programs, (cdiv(pairs, min(pairs, waves)),), counters=int(tile.scheme == "hopper"))


def shared_bytes(problem: Problem, tile: Tile) -> int:
    """At most what a program of the Hopper kernels takes, with what the driver reserves."""
    rows = tile.own * (1 if problem.which == "forward" else 2) + tile.stages * tile.other
    staged = problem.captured[problem.staged.value].dtype.itemsize if problem.staged else 0
    return (
        2 * rows * sum(problem.widths) + tile.masked_stages * tile.own * tile.other * staged + 2048 * (1 + problem.side)
    )


def rows_in_a_block(problem: Problem) -> int:
    """The most that the scheme `split` has registers for."""
    return min(CELL, 2**14 // (max(problem.widths) * problem.matrices[0].dtype.itemsize))


def heads_in_a_block(problem: Problem) -> int:
    """For the scheme `split`. They must share their keys and their tile map."""
    group = 1 if problem.listings and problem.listings[0].shape[1] > 1 else problem.group
    return max(n for n in range(1, rows_in_a_block(problem) // problem.extents[2] + 1) if group % n == 0)


def _chunks(problem: Problem, tile: Tile) -> Grid:
    (batch, heads, queries, keys), (low, high), pack = problem.extents, problem.band, heads_in_a_block(problem)
    reach = keys if problem.tiling.mapped else min(keys, max(high - low, 0) + queries + CELL)
    blocks, tiles = batch * heads // pack, cdiv(reach, CELL) * (CELL // tile.other)
    wanted = min(cdiv(tile.wave * multiprocessors(problem.device), blocks), MAX_CHUNKS)
    chunk = max(cdiv(tiles, wanted), MIN_CHUNK)
    chunks = cdiv(tiles, chunk)
    scratch = blocks * chunks * tile.own * (problem.widths[1] + 2) if chunks > 1 else 1
    return Grid(blocks * chunks, (pack, chunk, chunks), scratch, counters=blocks if chunks > 1 else 0)


def _pools(problem: Problem, tile: Tile) -> Grid:
    batch, heads = problem.extents[:2]
    pools = tile.wave * (CELL // max(tile.own, tile.other)) * multiprocessors(problem.device) // heads
    return Grid(heads * max(1, min(batch, pools)), (batch,))


GRIDS: dict[Scheme, Callable[[Problem, Tile], Grid]] = {
    "plain": _blocks,
    "hopper": _blocks,
    "split": _chunks,
    "pooled": _pools,
}
