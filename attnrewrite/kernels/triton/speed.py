"""How fast the kernels run a site on an H100, for the planner's estimates."""

from __future__ import annotations

from ...compat.symbols import hint
from ...runtime.provider import learned_slots
from ...runtime.speeds import Pace, Speed
from ...spec import AttentionSpec, Operands, masks
from .biases.as_features import further_features
from .biases.diagonals import tables_by_distance
from .device import uses_tf32
from .loads import block_loads, reads_rectangles
from .shapes import CELL

HALF = Pace(550, 0.45), Pace(400, 1.5)
TF32 = Pace(150, 1.0), Pace(90, 3.0)
FLOAT32 = Pace(47), Pace(33)
# Picoseconds for each pair: to load a number in one pass, and to add up its gradient
IN_RECTANGLES, ONE_BY_ONE = (0.3, 1.0), (3.0, 4.0)


def speed_of(spec: AttentionSpec, operands: Operands) -> Speed:
    forward, backward = HALF if operands.q.itemsize == 2 else TF32 if uses_tf32() else FLOAT32
    if features := further_features(spec, operands):
        return Speed(forward, backward, more_features=features)
    loading = summing = 0.0
    for load in set(masks.matrix_loads(*spec.formulas)) - set(block_loads(spec)):
        to_load, to_sum = IN_RECTANGLES if reads_rectangles(load) or load in tables_by_distance(spec) else ONE_BY_ONE
        loading, summing = loading + to_load, summing + to_sum * (load.value in learned_slots(operands))
    forward = forward._replace(more_picoseconds=loading)
    backward = backward._replace(more_picoseconds=2 * loading + summing)
    return Speed(forward, backward, splits_keys=hint(operands.q.size(2)) <= CELL and not spec.dropout)
