"""How much of a site is live, which decides among Hopper's kernels. With a tile map, the host waits to read that."""

from __future__ import annotations

from ....runtime.constant_cache import is_capturing
from ....runtime.numbers import example_of
from ....runtime.provider import TYPICAL_LENGTH
from ....spec.evaluate import band_limits
from ..device import cdiv
from ..problem import Problem
from ..shapes import CELL
from ..skipping.listings import LIVE_COUNT

MAX_SHARED_WORK = 1.1  # the pairs that live tiles of twice a cell's side may cover, for each one in a live cell
LEEWAY = 1.25  # where no tile of a single warpgroup fits, and the other choice is a slower scheme
LEEWAY_WITH_A_MAP = 0.95  # in the forward pass without boxes, where larger tiles also mask more pairs


def sharing_pays(problem: Problem) -> bool:
    """Whether tiles of twice a cell's side cover few more pairs than the live cells do. The first call decides."""
    leeway = _leeway(problem)
    if (key := ("sharing pays", problem.side, leeway)) not in problem.verdicts:
        if not _can_count(problem):
            return not problem.draft.has_data  # for a build ahead, the likelier guess
        queries, keys = map(example_of, problem.extents[2:])
        if problem.lengths_vary and not problem.spec.jagged and max(queries, keys) < TYPICAL_LENGTH:
            queries = keys = TYPICAL_LENGTH
        single, double = (_live_tiles(problem, side, queries, keys) for side in (CELL, 2 * CELL))
        problem.verdicts[key] = 4 * double <= MAX_SHARED_WORK * leeway * single or not single
    return problem.verdicts[key]


def keys_for_a_query(problem: Problem) -> float | None:
    """Those in live tiles of twice a cell's side, on average in the call at hand. None if that cannot be read now."""
    if not _can_count(problem):
        return None
    side, (queries, keys) = 2 * CELL, map(example_of, problem.extents[2:])
    return _live_tiles(problem, side, queries, keys) * side / cdiv(queries, side)


def _leeway(problem: Problem) -> float:
    if problem.eight_bits:
        return LEEWAY
    if max(problem.widths) > (128 if problem.which == "forward" else 64):
        return LEEWAY
    return LEEWAY_WITH_A_MAP if problem.which == "forward" and problem.tile_map and not problem.tiling.walks else 1


def _can_count(problem: Problem) -> bool:
    return not problem.tile_map or (problem.draft.has_data and not is_capturing(problem.draft.device))


def _live_tiles(problem: Problem, side: int, queries: int, keys: int) -> float:
    """In one head, on average. The lengths count only without a tile map."""
    if problem.tile_map:
        listing = problem.example_tile_map().with_side(side)[problem.side]
        return float(listing[:, :, : cdiv(example_of(problem.own_length), side), LIVE_COUNT].sum(2).float().mean())
    low, high = band_limits(problem.tiling.live, list(map(example_of, problem.operands.sizes)), queries, keys)
    down, across = cdiv(queries, side), cdiv(keys, side)
    diagonals = range(max(low // side, 1 - down), min(cdiv(high, side), across - 1) + 1)
    return sum(min(down, across - n) - max(0, -n) for n in diagonals)
