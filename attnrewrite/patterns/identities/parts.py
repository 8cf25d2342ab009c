"""Identities for weights that are used in parts. `cutting.py` computes each part on its own."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce

import torch
from torch import Tensor, fx

from ...capture import Program, calls, liveness
from ...capture.calls import example
from ...capture.program import OTHER_OPERANDS
from ...compat.symbols import hint
from ..core.candidates import PRODUCTS
from ..core.rows import SOFTMAXES, read_row_operation
from ..lifting import pointwise, views
from ..lifting.cuts import CATS, CUTS, Cut, end_to_end, read_cuts, sliced
from ..lifting.digits import same
from ..mismatch import Mismatch
from .cutting import ELEMENTWISE, Cutter, blocks_of
from .restatement import Restatement, supersede, supersede_alike
from .trails import comes_from, ends_a_trail
from .weighing import PLAIN_PRODUCTS, Weighing

MAX_READERS = 24
MAX_REBUILT = 1 / 8  # of the weights, for parts that are computed a second time


def one_product_for_each_block(program: Program) -> Iterator[Restatement]:
    """`cat([s, t]).softmax(-1) @ v` is a sum over the blocks of scores, each with its rows of `v`."""
    for node in list(program.graph.nodes):
        if calls.name_of(node) in PLAIN_PRODUCTS and any(map(_looks_like_joined_weights, node.all_input_nodes)):
            weighing = Weighing.read(program, node, SOFTMAXES)
            keys = [x for x in weighing.labels if x not in weighing.product.result] if weighing else []
            if weighing and len(keys) == 1 and keys[0] in (of_values := weighing.product.labels[1 - weighing.side]):
                dims = [labels.index(keys[0]) - len(labels) for labels in (weighing.labels, of_values)]
                whole = same(example(weighing.weights).size(dims[0]), example(weighing.values).size(dims[1]))
                if whole and (blocks := blocks_of(program, weighing.weights, weighing.node, dims[0])):
                    yield Restatement(weighing.node, partial(_sum_over_blocks, program, weighing, blocks, dims[1]))


def _looks_like_joined_weights(node: fx.Node) -> bool:
    return comes_from(node, SOFTMAXES, 6) and comes_from(node, CATS) and comes_from(node, PRODUCTS)


def _sum_over_blocks(program: Program, weighing: Weighing, blocks: list[Cut], dim_of_values: int) -> None:
    node, cutter, outs = weighing.node, Cutter(program), []
    node.meta[OTHER_OPERANDS] = True
    for block in blocks:
        weights = cutter.part(weighing.weights, node, block)
        values = _block_of_values(program, weighing.values, node, block._replace(dim=dim_of_values))
        outs.append(weighing.with_operands(program, weights, values, node))

    def add_up(*parts: Tensor) -> Tensor:
        return reduce(torch.add, (x.to(torch.promote_types(x.dtype, torch.float32)) for x in parts)).to(parts[0].dtype)

    out = program.spell("add up blocks", add_up, outs, node)
    supersede_alike(program, node, out)
    cutter.clean_up()


def _block_of_values(program: Program, values: fx.Node, reader: fx.Node, block: Cut) -> fx.Node:
    """If they were joined likewise, that copy becomes needless."""
    node = program.as_read(values, reader)
    if node and calls.is_aten(node) and calls.name_of(node) in CATS and program.modes[node] == program.modes[reader]:
        parts, whole = calls.arguments(node)["tensors"], example(node)
        if calls.arguments(node)["dim"] % whole.ndim - whole.ndim == block.dim and all(
            example(x).ndim == whole.ndim for x in parts
        ):
            lengths = [example(x).size(block.dim) for x in parts]
            for x, cut in zip(parts, end_to_end(block.dim, lengths), strict=True):
                alike = (
                    same(cut.start, block.start) and same(cut.length, block.length) and example(x).dtype == whole.dtype
                )
                if alike and not program.writers(x, node, reader):
                    return x
    return sliced(program, values, block, reader)


def parts_on_their_own(program: Program) -> Iterator[Restatement]:
    """A part of the weights, such as every other head, one block or the first row, from parts of `q` and `k`."""
    for node in list(program.graph.nodes):
        if program.is_erased(node) or calls.name_of(node) not in SOFTMAXES or not _looks_cut(node):
            continue
        if comes_from(node, PRODUCTS) and (row := read_row_operation(program, softmax := program.lower(node))):
            cuts = _cuts_of(program, softmax)
            joined = blocks_of(program, row.source, softmax, row.dim - example(softmax).ndim)
            if cuts and (joined or not comes_from(row.source, CATS, 4)):  # or it is a softmax with a sink
                yield Restatement(softmax, partial(_compute_apart, program, softmax, cuts))


def _looks_cut(softmax: fx.Node) -> bool:
    nodes = {softmax}
    for _ in range(6):
        nodes = {y for x in nodes for y in calls.data_users(x) if not ends_a_trail(y)}
        if any(calls.name_of(x) in CUTS and isinstance(example(x.args[0]), Tensor) for x in nodes):
            return True
    return False


def _cuts_of(program: Program, softmax: fx.Node) -> list[tuple[fx.Node, fx.Node, Cut]]:
    """The parts that are taken of it after elementwise steps and views: each with the node that cuts it out."""
    found, pending, seen = [], [softmax], set[fx.Node]()
    while pending and len(seen) < MAX_READERS:
        tensor = pending.pop()
        while any(not ends_a_trail(x) and program.expand(x) for x in calls.data_users(tensor)):
            pass
        for user in sorted(set(filter(calls.is_aten, calls.data_users(tensor))) - seen):
            seen.add(user)
            if cuts := read_cuts(user, tensor):
                found += [(part, user, cut) for part, cut in cuts.items()]
            elif views.is_view(user) or pointwise.functional_name(user) in ELEMENTWISE:
                pending.append(user)
    return found


def _compute_apart(program: Program, softmax: fx.Node, cuts: list[tuple[fx.Node, fx.Node, Cut]]) -> None:
    for part, *_ in cuts:  # those that nothing needs, as for weights that the caller drops
        if not program.is_erased(part) and not (found := liveness.derived_from(program, part, ()))[1]:
            liveness.remove(program, found[0])
    cuts = [x for x in cuts if not program.is_erased(x[0])]
    cutter, share = Cutter(program), sum(hint(example(x).numel()) for x, *_ in cuts) / hint(example(softmax).numel())
    for part, reader, cut in cuts:
        tensor = calls.arguments(reader)["input"]
        if program.writers(part, after=reader):
            raise Mismatch(part, "shares its memory with weights that change later")
        new = cutter.part(tensor, reader, cut)
        if example(part).ndim < example(new).ndim:
            new = program.spell(("squeeze", cut.dim), partial(torch.squeeze, dim=cut.dim), [new], reader)
        supersede(program, part, new)
    for reader in {x for _, x, _ in cuts if not program.is_erased(x) and not any(item.users for item in x.users)}:
        for node in (*reader.users, reader):
            program.erase(node)
    cutter.clean_up()
    if share > (1 if program.is_erased(softmax) else MAX_REBUILT):
        raise Mismatch(softmax, "is needed in parts that cost too much to compute again")
