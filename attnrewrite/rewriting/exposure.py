"""Which tensors of a graph its caller can edit between the forward and the backward pass.

Those are the graph's inputs and outputs, their views, and whatever a compiler may turn into one: Inductor hands on `x`
itself for `x.clone()`, `x * 1` or a dropout of zero. So a step counts as making new data only if it is known to.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, fx

from ..capture import Mode, Program, calls
from ..capture.calls import example
from ..capture.templates import signature, stand_in
from ..compat.autograd import watching_saved_tensors
from ..compat.tensors import storage_id
from ..runtime.snapshots import SNAPSHOT

MAKES_NEW_DATA = re.compile(
    r"i?matmul|linear|b?mm|addmm|baddbmm|conv\dd|convolution|embedding|snapshot|.*attention.*|.*_norm|normalize"
    r"|(log_)?softmax|cross_entropy|sum|mean|cumsum|square|exp|tanh|sigmoid|relu|gelu|silu|softplus|elu|neg|sin|cos"
    r"|log|r?sqrt|tril|triu"
)
ARITHMETIC = re.compile(r"i?(add|sub|mul|div|truediv)_?|einsum|where|masked_fill_?|index|getitem|gather|index_select")
STORES = ("copy_", "setitem")  # into their first argument


class Exposure:
    def __init__(self, program: Program, from_inputs: dict[fx.Node, bool] | None = None) -> None:
        self.program = program
        self._from_inputs = {} if from_inputs is None else from_inputs  # see `_depends_on_an_input`
        self._exposed: dict[fx.Node, bool] = {}  # many layers ask about the same mask

    def is_exposed(self, node: fx.Node) -> bool:
        """Whether the tensor may share its memory with an input or an output of the graph."""
        if (node := self._first_alias(node)) not in self._exposed:
            origins = list(_reach([node], self._same_data_before))
            self._exposed[node] = any(map(_is_input, origins)) or self.escapes(*origins)
        return self._exposed[node]

    def escapes(self, *nodes: fx.Node) -> bool:
        """Whether one of the tensors may share its memory with an output of the graph."""
        return any(x.op == "output" for x in _reach(nodes, self._same_data_after))

    def is_exposed_copy(self, node: fx.Node) -> bool:
        """Whether eager gives the tensor memory of its own, but a compiler may not, as for the clone of an input."""
        aliases = self.program.storage(node).nodes
        if any(_is_input(x) or any(user.op == "output" for user in x.users) for x in aliases):
            return False
        return _ThroughPlainCopies(self.program, self._from_inputs).is_exposed(node)

    def _first_alias(self, node: fx.Node) -> fx.Node:
        return next(iter(self.program.storage(node).nodes), node)

    def _aliases(self, node: fx.Node) -> Iterable[fx.Node]:
        """A search reaches all of them through the first, in linear time."""
        return self.program.storage(node).nodes if node is (first := self._first_alias(node)) else [first]

    def _same_data_before(self, node: fx.Node) -> Iterator[fx.Node]:
        yield from self._aliases(node)
        yield from (x for x in _tensor_inputs(node) if self._may_hand_on(node, x))

    def _same_data_after(self, node: fx.Node) -> Iterator[fx.Node]:
        yield from self._aliases(node)
        for user in node.users:
            if calls.name_of(user) in STORES:
                yield user.all_input_nodes[0]
            elif user.op == "output" or (node in calls.data_inputs(user) and self._may_hand_on(user, node)):
                yield user

    def _may_hand_on(self, step: fx.Node, source: fx.Node) -> bool:
        name = calls.name_of(step)
        if self.program.storage(step) is self.program.storage(source):
            return True
        if not _holds_tensors(step) or _differ_in_kind(example(step), example(source)):
            return False
        if not (calls.is_operator(step) or calls.is_traceable(step)):
            return True
        if ARITHMETIC.fullmatch(name):
            return not any(self._depends_on_an_input(x) for x in _tensor_inputs(step) if x is not source)
        return not MAKES_NEW_DATA.fullmatch(name)

    def _depends_on_an_input(self, node: fx.Node) -> bool:
        """If not, a compiler may find that it holds only ones or zeros."""
        known = self._from_inputs
        unknown = _reach([node], lambda step: (x for x in _tensor_inputs(step) if x not in known))
        for step in () if node in known else sorted(unknown):  # in the graph's order, so that its inputs come first
            known[step] = step.op == "placeholder" or any(known[x] for x in _tensor_inputs(step))
        return known[node]


class _ThroughPlainCopies(Exposure):
    """Follows only views, and those steps of torch's own that keep the shape and the strides."""

    def _may_hand_on(self, step: fx.Node, source: fx.Node) -> bool:
        if self.program.storage(step) is self.program.storage(source):
            return True
        values = [x for x in map(example, (step, source)) if isinstance(x, Tensor)]
        alike = len(values) == 2 and len({signature((x.shape, x.stride())) for x in values}) == 1
        return alike and (calls.is_aten(step) or calls.is_traceable(step)) and super()._may_hand_on(step, source)


def drop_needless_snapshots(graph: fx.Graph) -> None:
    """For an ATen graph without writes. A direct call or a stored program copies blindly, as it sees no graph."""
    if not (snapshots := graph.find_nodes(op="call_function", target=SNAPSHOT)):
        return
    program = Program(graph, Mode(grad=False, forward_ad=False), {})
    from_inputs: dict[fx.Node, bool] = {}
    for copy in snapshots:
        exposure, (source,) = Exposure(program, from_inputs), copy.all_input_nodes
        layouts = {signature((x.stride(), x.storage_offset())) for x in map(example, (source, copy))}
        if len(layouts) == 1 and not exposure.is_exposed(source) and not exposure.escapes(copy):
            program.replace(copy, source)
            program.erase(copy)


def kept_by(program: Program, product: fx.Node) -> list[fx.Node]:
    """The operands that the plain product itself keeps for the backward pass, which nobody may therefore edit.

    That depends on their strides, on autocast and on which need a gradient, so the product is run to find out.
    """
    saved: set[int] = set()

    def note(x: Tensor) -> None:
        saved.add(storage_id(x))

    with program.tracing(product), torch.enable_grad():
        values = {x: program.value(x) for x in product.all_input_nodes}
        tensors = {x: stand_in(value) for x, value in values.items() if isinstance(value, Tensor)}
        with contextlib.suppress(RuntimeError), watching_saved_tensors(note):  # as when it works in place
            calls.run(product, values | tensors)
    return [x for x, value in tensors.items() if storage_id(value) in saved]


def _reach(start: Iterable[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> Iterator[fx.Node]:
    pending = list(start)
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        pending += (new := set(neighbours(node)) - seen)
        seen |= new


def _is_input(node: fx.Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def _differ_in_kind(a: object, b: object) -> bool:
    """Other dtypes are not enough, as Inductor drops a cast to wider floats and back."""
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return False
    return a.is_floating_point() != b.is_floating_point() or a.device != b.device


def _holds_tensors(node: fx.Node) -> bool:
    value = example(node)
    return isinstance(value, Tensor | tuple | list | dict) and not isinstance(value, torch.Size)


def _tensor_inputs(node: fx.Node) -> list[fx.Node]:
    return list(filter(_holds_tensors, calls.data_inputs(node)))
