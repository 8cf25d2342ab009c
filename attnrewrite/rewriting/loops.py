"""Hands the result of a joined loop to the code that took its slices one by one.

Most such code only puts them together again, by `cat`, `stack` or assignments to a buffer. It then gets them as one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from ..capture import Program, calls, liveness
from ..capture.calls import example
from ..compat.symbols import is_static
from ..patterns.lifting.cuts import CATS, Cut, read_cuts, sliced
from ..patterns.lifting.digits import same
from .exposure import STORES

aten = torch.ops.aten
GATHERERS = CATS | {"stack"}


class Gathering(NamedTuple):
    steps: list[fx.Node]  # one `cat` or `stack`, or a `copy_` for each slice
    dim: int  # of a slice's result, ahead of which the number of the slice goes
    buffer: fx.Node | None = None
    cut: Cut | None = None  # the part of the buffer that all slices fill


def read_gathering(program: Program, results: Sequence[fx.Node]) -> Gathering | None:
    """None unless that is all that happens to the slices' results."""
    for user in {user for x in results for user in x.users if calls.name_of(user) in GATHERERS | set(STORES)}:
        program.expand(user)
    if any(len(x.users) != 1 or program.writers(x, after=x) for x in results):
        return None
    steps = [next(iter(x.users)) for x in results]
    if not all(calls.is_aten(x) and program.modes[x] == program.modes[results[-1]] for x in steps):
        return None
    if calls.name_of(steps[0]) in GATHERERS and len(set(steps)) == 1:
        return _read_join(steps[0], results)
    return _read_stores(program, steps, results) if all(calls.name_of(x) == "copy_" for x in steps) else None


def _read_join(step: fx.Node, results: Sequence[fx.Node]) -> Gathering | None:
    """A `cat` may go on with other tensors, such as a shorter last slice."""
    named = calls.arguments(step)
    first, others = list(named["tensors"][: len(results)]), named["tensors"][len(results) :]
    fits = (
        first == list(results) and set(others).isdisjoint(results) and not (others and calls.name_of(step) == "stack")
    )
    plain = "out" not in step.kwargs and all(example(x).is_contiguous() for x in (step, results[0]))
    return Gathering([step], named["dim"] % example(step).ndim) if fits and plain else None


def _read_stores(program: Program, steps: list[fx.Node], results: Sequence[fx.Node]) -> Gathering | None:
    views = [program.lower(calls.arguments(x)["input"]) for x in steps]
    if any(x.users for x in steps):
        return None
    if not all(
        calls.is_aten(x) and x.all_input_nodes and list(x.users) == [step] for x, step in zip(views, steps, strict=True)
    ):
        return None
    buffer, part = views[0].all_input_nodes[0], example(results[0])
    first, *later = cuts = [read_cuts(x, buffer).get(x) for x in views]
    if first is None or not all(map(is_static, first)) or first.step != 1 or steps != sorted(steps):
        return None
    if later != [first._replace(start=first.start + n * first.length) for n in range(1, len(cuts))]:
        return None
    view = example(views[0])
    if view.ndim != example(buffer).ndim or view.ndim != part.ndim or not all(map(same, view.shape, part.shape)):
        return None
    users = {user for alias in program.storage(buffer).nodes for user in calls.data_users(alias)}
    if any(steps[0] < x < steps[-1] for x in users - {*steps, *views}):
        return None
    return Gathering(steps, first.dim % part.ndim, buffer, first._replace(length=first.length * len(steps)))


def apart(program: Program, joined: fx.Node, at: fx.Node) -> list[fx.Node]:
    """The result of each slice, in memory of its own."""
    return list(program.spell("apart", lambda x: [part.clone() for part in x.unbind()], [joined], at))


def gather(program: Program, gathering: Gathering, joined: fx.Node, parts: list[fx.Node]) -> None:
    """Lets the steps read `joined` in place of its parts. Those that a check stands between are left as they are."""
    (*earlier, last), dim = gathering.steps, gathering.dim
    if {user for x in parts for user in x.users} != set(gathering.steps):
        return
    stacks = calls.name_of(last) == "stack"

    def as_one(x: Tensor) -> Tensor:
        return x.movedim(0, dim) if stacks else x.movedim(0, dim).flatten(dim, dim + 1)

    whole, inputs = program.spell(("as one", dim, stacks), as_one, [joined], last), last.all_input_nodes
    if gathering.buffer and gathering.cut:
        last.args = sliced(program, gathering.buffer, gathering.cut, last), whole
    else:
        last.target, last.args = aten.cat.default, ([whole, *calls.arguments(last)["tensors"][len(parts) :]], dim)
    last.kwargs = {}
    liveness.remove(program, earlier)
    liveness.prune(program, inputs)
