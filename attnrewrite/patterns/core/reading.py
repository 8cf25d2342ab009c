"""An attention as it was read from the graph, whether from two products or from an SDPA call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from ...capture import Program
from ...capture.calls import example
from ...capture.program import FLEX
from ...compat.unbacked import depends_on_data
from ...spec import DTYPES, AttentionSpec, Original
from ...spec.expr import Expr
from ..advice import Advice
from ..lifting.coords import Sizes
from ..lifting.lift import has_known_shape
from ..mismatch import Mismatch
from .roles import Roles


@dataclass(frozen=True)
class Reading:
    first: fx.Node
    second: fx.Node
    roles: Roles
    spec: AttentionSpec
    sink: Expr | None
    captured: list[fx.Node]  # by the slots of the formulas
    sizes: Sizes
    original: Original = "matrix"
    tail: tuple[fx.Node, ...] = ()  # later nodes that it includes; the last one gives its result
    remark: str = ""  # for the report


def original_of(product: fx.Node) -> Original:
    return "flex" if product.meta.get(FLEX) else "matrix"


def check_site(program: Program, node: fx.Node, operands: Sequence[fx.Node]) -> None:
    if example(node).dtype not in DTYPES:
        advice = Advice.USE_FLOAT32 if example(node).dtype.is_floating_point else None
        raise Mismatch(node, f"runs in {example(node).dtype}, which no kernel takes", advice)
    if not all(has_known_shape(example(x)) for x in operands):
        from_data = any(depends_on_data(size) for x in operands for size in example(x).shape)
        advice = Advice.CHECK_THE_LENGTH if from_data else None
        raise Mismatch(node, "has an operand that is empty, or whose shape depends on data", advice)
    check_mode(program, node)


def check_mode(program: Program, node: fx.Node) -> None:
    if program.is_stored and (transforms := program.modes[node].transforms):
        advice = Advice.BATCH_WITHOUT_VMAP if transforms[0].kind == "vmap" else None
        raise Mismatch(node, f"runs under torch.func.{transforms[0].kind}, whose values a stored program lacks", advice)
    if program.is_stored and program.modes[node].forward_ad:
        raise Mismatch(node, "runs in forward mode, whose tangents a stored program lacks")
    if program.modes[node].inner_gradients and program.needs_grad(node):
        raise Mismatch(node, "is in a graph that calls `autograd.grad` on its own tensors, or with `create_graph`")
