"""What an identity offers: another spelling of a few nodes, in which the matcher can see plain attention."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from ...capture import Program, calls, liveness
from ...compat.operators import out_of_place
from ..lifting.digits import is_one, same
from ..mismatch import Mismatch


class Restatement(NamedTuple):
    anchor: fx.Node  # the new nodes go ahead of it, and get its place in the source
    apply: Callable[[], object]  # it may edit the graph freely and then raise `Mismatch`: the pass keeps a copy


# It may expand nodes, but changes nothing else. It runs on every graph, so it first looks at names alone.
# Each restatement is applied before the next is asked for.
Identity = Callable[[Program], Iterable[Restatement]]


def again(
    program: Program, node: fx.Node, operands: Mapping[fx.Node, fx.Node], at: fx.Node, dtype: torch.dtype | None = None
) -> fx.Node:
    """An ATen node's operator on other operands, and never in place. By default, the result keeps its dtype."""
    target: Any = out_of_place(node.target) if program.written_by(node) else node.target
    inputs = node.all_input_nodes
    if not callable(target) or "out" in node.kwargs:
        raise Mismatch(node, "works only in place")
    dtype, arguments = dtype or calls.example(node).dtype, (node.args, node.kwargs)

    def code(*values: Any) -> Any:
        args, kwargs = fx.map_arg(arguments, lambda x: values[inputs.index(x)])
        result = target(*args, **kwargs)
        return result if result.dtype == dtype else result.to(dtype)

    key = target, dtype, repr(fx.map_arg(arguments, lambda x: f"%{inputs.index(x)}"))
    return program.spell(key, code, [operands.get(x, x) for x in inputs], at)


def take_place(program: Program, old: fx.Node, new: fx.Node) -> None:
    if any(user.op == "output" for user in old.users):  # a stored program's signature refers to those by name
        new.name = old.name
    program.replace(old, new)
    program.erase(old)


def supersede(program: Program, old: fx.Node, new: fx.Node) -> None:
    """Also erases what only the old node needed."""
    inputs = old.all_input_nodes
    take_place(program, old, new)
    liveness.prune(program, inputs)


def supersede_alike(program: Program, old: fx.Node, new: fx.Node) -> None:
    """For a tensor whose strides later views may rely on."""
    have, want = calls.example(new), calls.example(old)
    if not all(is_one(n) or same(a, b) for n, a, b in zip(want.shape, have.stride(), want.stride(), strict=True)):
        raise Mismatch(old, "would lie in memory in another order")
    supersede(program, old, new)
