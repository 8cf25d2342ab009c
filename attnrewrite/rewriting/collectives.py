"""Makes sure that fusing a site on DTensors leaves a rank's collectives as they are in eager.

A rank can run a frame eagerly while the others run it compiled, as when it alone reaches Dynamo's recompile limit. The
job then hangs, or mixes up tensors, unless both forms make the same collectives. DTensor chooses eager's by a cost
model, so a site is fused only if neither form has any, and if both give the gradients the same placements.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..capture import Program, calls, dtensors
from ..capture.dtensors import REPLICATED, SUMMED, Place, Take
from ..patterns import Advice, Match, Mismatch
from ..patterns.matches import Shard

ADVICE = Advice.REDISTRIBUTE


def check_collectives(program: Program, match: Match, shard: Shard, from_scores: Collection[fx.Node]) -> None:
    """`from_scores` are the nodes between the two products, which include those that work in place."""
    taken = [(program.current(x), take) for x, take in zip((*match.qkv, *match.tensors), shard.takes, strict=True)]
    if shard.have != shard.want or not all(_is_at_hand(program, *pair) for pair in taken):
        raise Mismatch(match.second, "would make other collectives fused than it does in eager", ADVICE)
    inputs = {node for node, _ in taken}
    try:
        with program.tracing(match.second), dtensors.noting_collectives() as collectives:
            gradients = _run_in_eager(program, _steps(match.end, inputs, from_scores), inputs, match.end)
    except RuntimeError as error:
        raise Mismatch(match.second, f"makes collectives in eager that are not known ({error})", ADVICE) from error
    if collectives:
        raise Mismatch(match.second, f"makes collectives in eager ({collectives[0]}), and would not if fused", ADVICE)
    for node, take in taken:
        if gradients.get(node, take.places) != take.places:
            raise Mismatch(node, "would get its gradient with other placements fused than in eager", ADVICE)


def _is_at_hand(program: Program, node: fx.Node, take: Take) -> bool:
    """Whether this rank has its part already. Cutting a replica is free, but gathers the gradient."""
    if (value := dtensors.of(node)) is None:
        return True
    wanted = [REPLICATED if place == SUMMED else place for place in take.places]
    pairs = zip(dtensors.places_of(value), wanted, strict=True)
    return all(old == new or (old == REPLICATED and not program.needs_grad(node)) for old, new in pairs)


def _steps(end: fx.Node, inputs: Collection[fx.Node], from_scores: Collection[fx.Node]) -> list[fx.Node]:
    """All that the site computes from its inputs, in order."""
    found, pending = set[fx.Node](), [end, *from_scores]
    while pending:
        node = pending.pop()
        computed = node.op.startswith("call") and isinstance(calls.example(node), Tensor | tuple | list)
        if computed and node not in found and node not in inputs:
            found.add(node)
            pending += calls.data_inputs(node)
    return sorted(found)


def _run_in_eager(
    program: Program, steps: Sequence[fx.Node], inputs: Collection[fx.Node], end: fx.Node
) -> dict[fx.Node, tuple[Place, ...]]:
    """Runs both passes on the example values. Gives the placements of the inputs' gradients."""
    values: dict[fx.Node, Any] = {x: dtensors.own_example(x) for step in steps for x in step.all_input_nodes}
    values |= {node: x.detach() for node, x in values.items() if isinstance(x, Tensor)}
    leaves = {x: values[x].requires_grad_() for x in inputs if x in values and program.needs_grad(x)}
    for step in steps:
        with torch.set_grad_enabled(program.modes[step].grad):
            values[step] = calls.run(step, values)
    if not (out := values[end]).requires_grad:
        return {}
    gradients = torch.autograd.grad(out, list(leaves.values()), out.detach(), allow_unused=True)
    return {node: dtensors.places_of(x) for node, x in zip(leaves, gradients, strict=True) if x is not None}
