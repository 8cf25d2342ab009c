"""What an identity offers: another spelling of a few nodes, in which the matcher can see plain attention."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import fx

from ...capture import Program, liveness


class Restatement(NamedTuple):
    anchor: fx.Node  # the new nodes go ahead of it, and get its place in the source
    apply: Callable[[], object]  # it may edit the graph freely, as the pass can go back to a copy


# It may expand nodes, but changes nothing else. It runs on every graph, so it first looks at names alone.
# Each restatement is applied before the next is asked for.
Identity = Callable[[Program], Iterable[Restatement]]


def spell(program: Program, key: Hashable, code: Callable[..., Any], inputs: Sequence[fx.Node], at: fx.Node) -> fx.Node:
    """Inserts the trace of `code(*inputs)` ahead of a node, and gives its result. `key` says all about `code`."""
    inputs = [program.current(x) for x in inputs]
    template = program.template(key, code, inputs, at)
    return program.splice(template, inputs, at)[template.result]


def supersede(program: Program, old: fx.Node, new: fx.Node) -> None:
    """Also erases what only the old node needed."""
    if any(user.op == "output" for user in old.users):  # a stored program's signature refers to those by name
        new.name = old.name
    program.replace(old, new)
    inputs = old.all_input_nodes
    program.erase(old)
    liveness.prune(program, inputs)
