"""A band of scores that is cut from the products of overlapping chunks, as in Longformer, is a product with windows.

Such code multiplies chunks of queries and keys, and moves the diagonals of the result into a row of slots for each
query. It later skews the weights back, and multiplies them by overlapping chunks of the values. Both products are
restated over `unfold`, which `forms/windows.py` turns into a mask.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ...capture import Program, calls, liveness
from ...capture.calls import example
from ...capture.program import OTHER_OPERANDS, WINDOWS
from ...spec.isolation import isolated
from ..mismatch import Mismatch
from .chunks import Chunks, batch_of, overlaps_itself, read_chunked_product, read_chunks
from .movement import Movement, is_made_by_moving, read_movement
from .restatement import Restatement, take_place
from .trails import MAX_STEPS, ends_a_trail
from .weighing import PLAIN_PRODUCTS

log = logging.getLogger("attnrewrite")


class _Band(NamedTuple):
    node: fx.Node  # as its reader takes it
    moved: Movement
    product: fx.Node
    queries: Chunks
    keys: Chunks
    order: tuple[int, ...]  # of its dimensions in memory
    before: int  # the slots ahead of a query's own position


def diagonals_of_chunks(program: Program) -> Iterator[Restatement]:
    for node in [x for x in program.graph.nodes if calls.name_of(x) in PLAIN_PRODUCTS]:
        operands = [] if program.is_erased(node) else node.all_input_nodes
        if any(map(overlaps_itself, operands)) and any(is_made_by_moving(program, x) for x in operands):
            try:
                product, skew, values = _read_skew(program, node)
            except Mismatch as mismatch:
                log.debug("the weights are not skewed onto chunks: %s", mismatch)
            else:
                yield Restatement(product, partial(_restate, program, product, skew, values))


def _read_skew(program: Program, node: fx.Node) -> tuple[fx.Node, Movement, Chunks]:
    """The second product, the movement of its weights, and its values."""
    product = read_chunked_product(program, node)
    side, batch = int(overlaps_itself(product.operands[0])), batch_of(product.node)
    if product.labels[side][:-1] != product.result[:-1] or not example(product.node).is_contiguous():
        raise Mismatch(node, "has its axes in another order")
    values = read_chunks(program, product, 1 - side, product.labels[side][-1], product.result[-1])
    skew = read_movement(program, product.operands[side], product.reader, lambda source: math.prod(batch))
    weights = program.current(product.operands[side])
    if not set(calls.data_users(weights)) <= {*skew.nodes, product.node}:
        raise Mismatch(weights, "is used elsewhere")
    in_order = skew.leads_with_samples(range(len(batch) + 3)) and skew.places.shape[:-3].numel() == 1
    in_order = in_order and example(weights).shape[:-1] == example(product.node).shape[:-1]
    if not in_order or not isolated(_is_skewed)(skew, values, math.prod(batch)):
        raise Mismatch(node, "does not weigh a window of the values for each query")
    return product.node, skew, values


def _is_skewed(skew: Movement, values: Chunks, samples: int) -> bool:
    """Whether slot `s` of query `n` meets value `n + s`, and all else is zero."""
    (count, rows, columns), slots = skew.places.shape[-3:], int(example(skew.source).size(-1))
    queries = torch.arange(count * rows).view(count, rows, 1)
    slot = torch.arange(count).view(-1, 1, 1) * values.step + torch.arange(columns) - queries
    expected = torch.where(inside := (slot >= 0) & (slot < slots), queries * slots + slot, -1)
    uses_all = samples * int(inside.sum()) == samples * count * rows * slots == example(skew.source).numel()
    fits = uses_all and not skew.fill and values.length == count * rows + slots - 1
    return fits and bool((skew.places == expected).all())


def _restate(program: Program, product: fx.Node, skew: Movement, values: Chunks) -> None:
    shape, dtype = tuple(map(int, example(product).shape)), example(product).dtype

    def weigh(weights: Tensor, tokens: Tensor) -> Tensor:
        weights = weights.to(dtype).reshape(*shape[:-3], -1, slots := weights.size(-1))
        return torch.einsum("...ns,...nds->...nd", weights, tokens.to(dtype).unfold(-2, slots, 1)).view(shape)

    product.meta[WINDOWS] = product.meta[OTHER_OPERANDS] = True
    take_place(program, product, program.spell((WINDOWS, shape, dtype), weigh, [skew.source, values.tokens], product))
    liveness.remove(program, skew.nodes)
    _restate_bands(program, skew.source)


def _restate_bands(program: Program, weights: fx.Node) -> None:
    """Searches back from the weights. A mask may come as a band too, from a product of ones and a vector."""
    readers = {weights}
    for _ in range(MAX_STEPS):
        earlier = set[fx.Node]()
        for reader in map(program.current, sorted(readers)):
            for node in [] if program.is_erased(reader) or ends_a_trail(reader) else calls.data_inputs(reader):
                try:
                    band = _read_band(program, node, reader)
                except Mismatch:
                    node = program.current(node)
                    earlier.update((node, *program.writers(node, node, program.current(reader))))
                else:
                    _restate_band(program, band)
        readers = {x for x in earlier if not program.is_erased(x)}


def _read_band(program: Program, node: fx.Node, reader: fx.Node) -> _Band:
    moved = read_movement(program, node, reader, lambda source: math.prod(batch_of(source)))
    product, node = read_chunked_product(program, moved.source), program.current(node)
    feature = next((x for x in product.labels[0] if x not in product.result), None)
    side = int(product.result[-2] not in product.labels[0])
    queries, keys = (read_chunks(program, product, side ^ n, product.result[n - 2], feature) for n in (0, 1))
    value, others = example(node), set(node.users) - moved.nodes
    order = sorted(range(value.ndim), key=lambda dim: (value.size(dim) > 1, -value.stride(dim)))
    if not set(calls.data_users(product.node)) <= moved.nodes or any(x < product.node for x in others):
        raise Mismatch(node, "is used in other ways too")
    with program.tracing(node):
        if value.storage_offset() or not value.permute(order).is_contiguous():
            raise Mismatch(node, "has gaps in memory, on which later views may rely")
    places = isolated(Tensor.permute)(moved.places, order)
    if not moved.leads_with_samples(order) or places.numel() != queries.length * places.size(-1):
        raise Mismatch(node, "has no row of slots for each query")
    before = isolated(_keys_before)(places, example(product.node).shape[-2:], queries, keys)
    if before is None:
        raise Mismatch(node, "is no band of its product")
    return _Band(node, moved, product.node, queries, keys, tuple(order), before)


def _keys_before(places: Tensor, tile: torch.Size, queries: Chunks, keys: Chunks) -> int | None:
    """The `n` for which slot `s` of query `i` holds key `i + s - n`, and the fill just where there is no such key."""
    places, (rows, columns) = places.reshape(queries.length, -1), map(int, tile)
    if not (kept := places >= 0).any():
        return None
    chunk, row, column = places // (rows * columns), places // columns % rows, places % columns
    query = torch.arange(queries.length)[:, None]
    shifted_key = query + torch.arange(places.size(1))
    shifts = (shifted_key - chunk * keys.step - column)[kept]
    exists = (shifted_key >= (before := int(shifts[0]))) & (shifted_key < before + keys.length)
    is_band = (shifts == before).all() and (chunk * queries.step + row == query)[kept].all()
    return before if is_band and torch.equal(kept, exists) else None


def _restate_band(program: Program, band: _Band) -> None:
    value, order, before, fill = example(band.node), band.order, band.before, band.moved.fill
    shape, dtype = tuple(int(value.size(dim)) for dim in order), value.dtype

    def score(q: Tensor, k: Tensor) -> Tensor:
        queries, keys, slots = q.size(-2), k.size(-2), shape[-1]
        windows = F.pad(k.to(dtype), (0, 0, before, queries + slots - 1 - before - keys)).unfold(-2, slots, 1)
        scores = torch.einsum("...nd,...nds->...ns", q.to(dtype), windows)
        if fill is not None:
            key = torch.arange(queries, device=q.device)[:, None] + torch.arange(slots, device=q.device) - before
            scores = scores.masked_fill((key < 0) | (key >= keys), fill)
        return scores.view(shape).permute([order.index(dim) for dim in range(len(order))])

    settings, tokens = (WINDOWS, shape, order, dtype, before, fill), [band.queries.tokens, band.keys.tokens]
    program.replace(band.node, program.spell(settings, score, tokens, band.product))
    liveness.remove(program, {*band.moved.nodes, band.product})
