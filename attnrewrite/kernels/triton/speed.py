"""How fast the kernels run a site on an H100, for the planner's estimates."""

from __future__ import annotations

import math

from ...compat.symbols import hint
from ...runtime.provider import learned_slots
from ...runtime.speeds import Pace, Speed
from ...spec import AttentionSpec, Operands, masks
from ...spec.products import further_products
from .biases.as_features import further_features
from .biases.diagonals import tables_for_strips
from .biases.joined_products import products_to_join, without
from .device import next_power_of_two, uses_tf32
from .layout import widths
from .loads import block_loads, reads_rectangles
from .portable.products import FEW_FEATURES, has_tables, table_features
from .portable.schemes import MIN_ROWS
from .portable.wide import CHUNK
from .problem import has_wide_heads, is_one_tile
from .shapes import CELL
from .skipping.tiling import tiling_of
from .sm90 import wide
from .sm90.scheme import may_run

HALF = Pace(550, 0.42), Pace(320, 1.7, microseconds=3)
WIDE_HALF_IN_PLAIN_KERNELS = Pace(390), Pace(230, microseconds=3)
WIDE_HALF_WITH_A_MATRIX = Pace(220), Pace(100, microseconds=3)
WIDE, IN_SLABS, IN_CHUNKS = Pace(570), Pace(155), Pace(410)  # for heads over 256
SINGLE_IN_SLABS = Pace(8), Pace(30)
TF32 = Pace(150, 1.0), Pace(90, 3.0, microseconds=3)
FLOAT32 = Pace(55, microseconds=10), Pace(40, microseconds=3)
WIDE_FLOAT32 = Pace(45, microseconds=10), Pace(28, microseconds=3)  # over 64 features, with smaller tiles
# Picoseconds for each pair: to load a number in one pass, and to add up its gradient
IN_RECTANGLES, ONE_BY_ONE = (0.5, 1.5), (2.5, 4.0)
BY_DISTANCE, BY_DISTANCE_WITH_SPILLS = (1.0, 3.7), 12.0  # likewise, for 64 features of a table: forward and backward
HELPER = 3.5  # microseconds for each further launch, such as those that make a tile map


def speed_of(spec: AttentionSpec, operands: Operands) -> Speed:
    if joined := products_to_join(spec, operands):
        speed = speed_of(without(spec, joined), operands)
        features = speed.more_features + sum(x.features(operands.tensors) for x in joined)
        return speed._replace(forward=_slowed(speed.forward, 0.0, 2), more_features=features)
    if has_wide_heads(operands):
        return _with_products(_wide(spec, operands), spec, operands)
    half, learned = operands.q.itemsize == 2, learned_slots(operands)
    dim = max(hint(x.size(3)) for x in (operands.q, operands.v))
    forward, backward = HALF if half else TF32 if uses_tf32() else FLOAT32 if dim <= 64 else WIDE_FLOAT32
    if features := further_features(spec, operands):
        return Speed(_slowed(forward, 0.0, 2), _slowed(backward, 0.0, 3), more_features=features)
    loads = set(masks.matrix_loads(*spec.formulas)) - set(block_loads(spec))
    if spec.hints.lengths and is_one_tile(spec, operands):
        return _pooled(forward, backward, spec.hints.lengths, len(learned))
    few_queries = hint(operands.q.size(2)) <= CELL
    strips = tables_for_strips(spec, operands)
    if half and loads and dim > 128:
        forward, backward = WIDE_HALF_WITH_A_MATRIX
    elif half and dim > CELL and not few_queries and not may_run(spec, operands):
        forward, backward = WIDE_HALF_IN_PLAIN_KERNELS
    loading = summing = 0.0
    for load in loads:
        to_load, to_sum = IN_RECTANGLES if reads_rectangles(load) or load in strips else ONE_BY_ONE
        loading, summing = loading + to_load, summing + to_sum * (load.value in learned)
    splits = few_queries and not spec.dropout and not has_tables(spec)
    if splits:  # its blocks have only as many rows as they need
        loading *= max(hint(operands.q.size(2)) / CELL, 0.25)
        forward = forward._replace(teraflops=2 * forward.teraflops)
    helpers = len(strips) + _tile_map_launches(spec)
    backward = _slowed(backward, 2 * loading + summing, 1 + len(strips) + 2 * len(learned))
    speed = Speed(_slowed(forward, loading, helpers), backward, splits, _padding(spec, operands))
    return _with_products(speed, spec, operands)


def _with_products(speed: Speed, spec: AttentionSpec, operands: Operands) -> Speed:
    """A product by distance is twice as wide as its tile. Its table takes a launch, and its gradient two."""
    learned, forward, backward, features = learned_slots(operands), speed.forward, speed.backward, speed.more_features
    spills = table_features(spec, operands) > FEW_FEATURES
    for product in further_products(spec.score):
        dim = product.features(operands.tensors)
        if product.by_distance:
            wide, features = max(dim, FEW_FEATURES) / FEW_FEATURES, features + 2 * dim
            forward = _slowed(forward, wide * BY_DISTANCE[0], 1)
            backward = _slowed(backward, wide * (BY_DISTANCE_WITH_SPILLS if spills else BY_DISTANCE[1]), 2)
        else:
            features += dim
            sums = bool(product.by_key and product.by_key.slot in learned)
            backward = _slowed(backward, sums * IN_RECTANGLES[1] * dim / CELL, 0)
    return speed._replace(forward=forward, backward=backward, more_features=features)


def _wide(spec: AttentionSpec, operands: Operands) -> Speed:
    """The backward pass skips only by the band, and has three launches for each chunk."""
    on_hopper, tiling = wide.suits(spec, operands), tiling_of(spec)
    forward, backward = (WIDE if on_hopper else IN_SLABS, IN_CHUNKS) if operands.q.itemsize == 2 else SINGLE_IN_SLABS
    cells = (math.ceil(hint(n) / CELL) for n in operands.extents[2:])
    filled = math.prod(n / (n + n % 2) for n in cells)  # its tiles have two cells on each side
    backward = backward._replace(teraflops=backward.teraflops * filled * (0.75 if tiling.mapped else 1))
    helpers = 1 + tiling.revisits + _tile_map_launches(spec)
    launches = 3 * math.ceil(hint(operands.k.size(2)) / CHUNK) + 2 * len(learned_slots(operands))
    loading = sum((IN_RECTANGLES if reads_rectangles(x) else ONE_BY_ONE)[0] for x in masks.matrix_loads(*spec.formulas))
    return Speed(
        _slowed(forward, loading, helpers), _slowed(backward, 3 * loading, launches), on_hopper, packs_heads=False
    )


def _padding(spec: AttentionSpec, operands: Operands) -> int:
    """The features that the portable kernels add to keys and values, on a site too small for Hopper's."""
    dims = [int(hint(x.size(3))) for x in (operands.q, operands.v)]
    return 0 if may_run(spec, operands) or hint(operands.q.size(2)) <= CELL else sum(widths(*dims)) - sum(dims)


def _pooled(forward: Pace, backward: Pace, lengths: tuple[int, int], learned: int) -> Speed:
    """Its one tile is only as large as it must be, has no start or end to pay for, and keeps what the batch shares."""
    share = math.prod(max(MIN_ROWS, next_power_of_two(n)) for n in lengths) / CELL**2 / 2
    paces = (Pace(x.teraflops / share, x.picoseconds * share, 0, x.microseconds) for x in (forward, backward))
    forward, backward = paces
    return Speed(forward, _slowed(backward, 0.0, 2 * learned))


def _tile_map_launches(spec: AttentionSpec) -> int:
    return 2 * (tiling_of(spec).mapped and not tiling_of(spec).has_fixed_map)


def _slowed(pace: Pace, picoseconds: float, launches: int) -> Pace:
    microseconds = pace.microseconds + launches * HELPER
    return pace._replace(more_picoseconds=pace.more_picoseconds + picoseconds, microseconds=microseconds)
