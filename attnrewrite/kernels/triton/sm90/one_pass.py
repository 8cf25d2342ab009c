"""Hopper's backward pass of five products: one kernel gives all three gradients. All is measured on an H100."""

from __future__ import annotations

import math

import torch

from ....compat.symbols import hint
from ....runtime.numbers import Size, example_of
from ....runtime.plans import Buffer
from ....runtime.provider import trains
from ....spec import AttentionSpec, Operands
from ....spec.expr import TRUE
from ..device import cdiv, multiprocessors
from ..launch import Launch
from ..layout import widths
from ..portable.one_pass import with_sums
from ..problem import Problem, lengths_vary
from ..scheme import Scheme
from ..shapes import CELL, Tile
from ..skipping.tiling import tiling_of
from . import scheme as sm90
from .liveness import keys_for_a_query, sharing_pays
from .tiles import ONE_PASS, STRIP, fitted, parts_of

MIN_KEYS_FOR_A_QUERY = {64: 1536, 128: 1024}  # with fewer, clearing and rounding the sums costs more than is saved
MAX_FEATURES_FOR_TWO_PASSES = 80  # of a wide head, which one pass would pad to 128
MIN_ITEMS_FOR_A_PROGRAM = 1.5  # with fewer, the kernel that owns queries fills the GPU better


class OnePass(Scheme):
    """The gradient of the queries is added up atomically, so its rounding may differ from call to call."""

    name = "one_pass"
    is_experimental = True  # as Gluon is

    def tile(self, problem: Problem) -> Tile | None:
        if problem.which != "all_grads" or problem.spec.jagged or not _takes_heads(*problem.dims):
            return None
        if not (sm90.can_run(problem) and sm90.has_registers_for_two(problem) and problem.takes_double_cells):
            return None
        if not (tile := fitted(problem, ONE_PASS)):
            return None
        if not _pays(problem) or problem.draft.depends_on(torch.are_deterministic_algorithms_enabled):
            return None
        return tile

    def wants_double_cells(self, spec: AttentionSpec, operands: Operands, training: bool) -> bool:
        width = max(widths(*(int(hint(x.size(3))) for x in (operands.q, operands.v))))
        enough_keys = example_of(hint(operands.k.size(2))) >= MIN_KEYS_FOR_A_QUERY.get(width, 0)
        return training and (enough_keys or lengths_vary(spec)) and sm90.may_run(spec, operands)

    def beats_cudnn(self, spec: AttentionSpec, operands: Operands) -> bool:
        """`python -m benchmarks.lengths` shows it."""
        if not trains(operands) or lengths_vary(spec) or not sm90.was_raced(spec, operands):
            return False
        (batch, kv_heads, keys, dim), heads = map(hint, operands.k.shape), hint(operands.q.size(1))
        if hint(operands.q.size(2)) != keys or not _takes_heads(dim, hint(operands.v.size(3))):
            return False
        long_rows = keys >= _fewest_keys(spec, dim) * (1 if spec.mask is TRUE else 2)
        return long_rows and kv_heads == heads and _fills_the_gpu(batch * kv_heads, keys, operands.q.device)

    def launch(self, problem: Problem, tile: Tile) -> Launch:
        counter = problem.draft.new_scratch([1], torch.int32)

        def add(sums: Buffer) -> Launch:
            return sm90.launch_programs(problem, tile, sm90.KERNELS["key_grad"], {"Sums": sums, "Counters": counter}, 2)

        return with_sums(problem, tile, counter, add)


def _takes_heads(*dims: int) -> bool:
    pads_too_much = any(STRIP < sum(parts_of(n)) <= MAX_FEATURES_FOR_TWO_PASSES for n in dims)
    return widths(*dims) in ((64, 64), (128, 128)) and not pads_too_much


def _fewest_keys(spec: AttentionSpec, width: int) -> int:
    """Two passes mask each partial tile twice. So without a mask, wide heads need as many keys as narrow ones."""
    tiling = tiling_of(spec)
    return MIN_KEYS_FOR_A_QUERY[128 if width > 64 and (tiling.mapped or tiling.has_band) else 64]


def _fills_the_gpu(key_heads: Size, keys: Size, device: torch.device) -> bool:
    return key_heads * cdiv(keys, 2 * CELL) >= math.ceil(MIN_ITEMS_FOR_A_PROGRAM * multiprocessors(device))


def _pays(problem: Problem) -> bool:
    """Among calls with about as many keys, the first decides."""
    (batch, heads, _, keys), fewest = problem.extents, _fewest_keys(problem.spec, problem.widths[0])
    if keys < fewest or not _fills_the_gpu(batch * (heads // problem.group), keys, problem.draft.device):
        return False
    if (key := ("one pass pays", keys >= 2 * fewest, keys >= 4 * fewest)) not in problem.verdicts:
        if (seen := keys_for_a_query(problem)) is None:
            return not problem.draft.has_data and keys >= 2 * fewest  # for a build ahead, the likelier guess
        problem.verdicts[key] = seen >= fewest and sharing_pays(problem)
    return problem.verdicts[key]
