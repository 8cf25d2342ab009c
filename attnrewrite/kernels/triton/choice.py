"""Picks the scheme and the tile for a problem. The thresholds are measured on an H100."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ...compat import private
from ...runtime.constant_cache import is_capturing
from ...spec import AttentionSpec, Operands, masks
from ...spec.evaluate import padded_extents
from . import shapes
from .codegen.attention import matrix_loads
from .codegen.build import has_gluon
from .device import cdiv, is_hopper
from .grids import SHARED_MEMORY, heads_in_a_block, rows_in_a_block, shared_bytes
from .layout import is_describable, widths
from .problem import Problem
from .shapes import CELL, Tile
from .skipping.tiling import tiling_of

MIN_SCORES_FOR_DESCRIPTORS = 2**26  # below this, a site is too short to pay for describing its tensors
MAX_COARSE_WORK = 1.1  # what tiles of twice a cell's side may cover, relative to cells
MAX_JUDGED = 1024
_coarse_work: dict[tuple[AttentionSpec, int], float] = {}


def is_one_tile(spec: AttentionSpec, operands: Operands) -> bool:
    q, k, v = operands[:3]
    narrow = max(q.size(3), v.size(3)) * q.itemsize <= 256
    return narrow and not spec.jagged and q.size(1) == k.size(1) and max(q.size(2), k.size(2)) <= CELL


def wants_coarse_map(spec: AttentionSpec, operands: Operands) -> bool:
    """Whether two warpgroups may share the site's tiles. It is known while tracing."""
    q, _, v = operands[:3]
    extents = [private.hint(n) for n in padded_extents(spec, operands)]
    tile_widths = widths(private.hint(q.size(3)), private.hint(v.size(3)))
    return (
        is_hopper(q.device) and q.itemsize == 2 and max(tile_widths) > 64 and _suits_hopper(spec, extents, tile_widths)
    )


def _suits_hopper(spec: AttentionSpec, extents: Sequence[int], tile_widths: tuple[int, int]) -> bool:
    large = math.prod(extents) >= MIN_SCORES_FOR_DESCRIPTORS and extents[2] > CELL
    return large and set(tile_widths) <= {64, 128} and not tiling_of(spec).walks


def uses_copy_engine(problem: Problem, tile: Tile) -> bool:
    scores = problem.scores * (8 if problem.which == "backward" else 1)  # its pointers would take too many registers
    large = problem.hopper and problem.half and scores >= MIN_SCORES_FOR_DESCRIPTORS
    return tile.scheme == "hopper" or (large and not problem.tiling.walks and tile.scheme != "split")


def first_tile(problem: Problem, listings: Sequence[Tensor]) -> Tile:
    queries, keys = problem.extents[2:]
    if problem.one_tile and problem.which in shapes.POOLED:
        return shapes.POOLED[problem.which]._replace(own=_side(queries), other=_side(keys))
    splits = problem.which == "forward" and not problem.spec.jagged and not problem.spec.dropout
    if splits and queries <= rows_in_a_block(problem):
        return shapes.SPLIT[problem.half]._replace(own=_side(queries * heads_in_a_block(problem)))
    coarse, fine = hopper_tiles(problem)
    if problem.side and max(problem.widths) > 64 and not _only_scales(problem.spec):  # it would run out of registers
        coarse = None
    if coarse and not (fine and problem.spec.jagged) and coarse_work(problem, listings) <= MAX_COARSE_WORK:
        return coarse
    return fine or plain_tile(problem)


def candidates(problem: Problem, first: Tile) -> list[Tile]:
    """What `max-autotune` times."""
    if first.scheme in ("split", "pooled"):
        others = [first._replace(stages=stages, wave=wave) for stages in (2, 3) for wave in (4, 16)]
    else:
        limit = CELL if problem.tiling.mapped else math.inf
        plain = [x for x in shapes.CANDIDATES if max(x.own, x.other) <= limit and max(problem.widths) <= 128]
        others = [*filter(None, hopper_tiles(problem)), plain_tile(problem), *(plain if problem.half else [])]
    return list(dict.fromkeys([first, *others]))


def fallback(problem: Problem, tile: Tile) -> Tile | None:
    """The next tile to try if this one cannot run. The pass `backward` has no portable kernel."""
    smaller = None if tile.scheme == "hopper" else shapes.smaller(tile)
    return smaller or (None if tile.scheme == "plain" or problem.which == "backward" else plain_tile(problem))


def hopper_tiles(problem: Problem) -> tuple[Tile | None, Tile | None]:
    """With two warpgroups in a program and with one, each if it can run."""
    suits = problem.hopper and problem.half and _suits_hopper(problem.spec, problem.extents, problem.widths)
    described = all(x.is_aligned and is_describable(x) for x in problem.matrices)
    staged = len(matrix_loads(*problem.spec.formulas)) <= bool(problem.staged)
    if not (suits and described and staged and has_gluon()) or problem.learned:
        return None, None
    coarse, fine = (table[problem.which].get(max(problem.widths)) for table in (shapes.COARSE, shapes.FINE))
    if len(problem.listings) == 2:
        coarse = None
    return _fitted(problem, coarse), _fitted(problem, fine)


def _fitted(problem: Problem, tile: Tile | None) -> Tile | None:
    if tile is None:
        return None
    trials = [tile, *(tile._replace(masked_stages=1, stages=n) for n in range(tile.stages, 1, -1))]
    return next((x for x in trials if shared_bytes(problem, x) * x.residents <= SHARED_MEMORY), None)


def plain_tile(problem: Problem) -> Tile:
    width, mapped = max(*problem.widths, 64), problem.tiling.mapped
    table = shapes.HALF if problem.half else shapes.SINGLE
    if problem.half and problem.hopper:
        table = (shapes.HOPPER_LEAN if _is_lean(problem.spec) else shapes.HOPPER_MAPPED) if mapped else shapes.HOPPER
    tile = table[problem.which][width]
    while tile.own >= 2 * max(problem.own_length, 16) or (mapped and tile.own > CELL):
        tile = tile._replace(own=tile.own // 2, warps=4 if width <= 128 else tile.warps)
    return tile


def _side(length: int) -> int:
    return max(16, 1 << (length - 1).bit_length())


def _only_scales(spec: AttentionSpec) -> bool:
    """In the tiles that need no mask."""
    return bool(masks.plain_scale(replace(spec, score=masks.fills(spec).bright))) and not spec.dropout


def _is_lean(spec: AttentionSpec) -> bool:
    return bool(masks.plain_scale(spec)) and not spec.dropout and all(x.kind == "bool" for x in matrix_loads(spec.mask))


def coarse_work(problem: Problem, listings: Sequence[Tensor]) -> float:
    """The pairs in the live tiles of twice a cell's side, over those in live cells.

    A tile map is judged once for a spec, by the first one seen, which waits for the device.
    """
    if not listings:
        fine, coarse = (_tiles_in_band(problem, side) for side in (CELL, 2 * CELL))
        return 4 * coarse / max(fine, 1)
    key = problem.spec, problem.side
    if (work := _coarse_work.get(key)) is None:
        if is_capturing(problem.device):
            return math.inf
        lines = [cdiv(problem.own_length, side) for side in (CELL, 2 * CELL)]
        fine, coarse = (int(x[:, :, :n, 1].sum()) for x, n in zip(listings[problem.side :: 2], lines, strict=True))
        if len(_coarse_work) >= MAX_JUDGED:
            _coarse_work.clear()
        work = _coarse_work[key] = 4 * coarse / max(fine, 1)
    return work


def _tiles_in_band(problem: Problem, side: int) -> int:
    (low, high), (queries, keys) = problem.band, problem.extents[2:]
    down, across = cdiv(queries, side), cdiv(keys, side)
    diagonals = range(max(low // side, 1 - down), min(cdiv(high, side), across - 1) + 1)
    return sum(min(down, across - n) - max(0, -n) for n in diagonals)
