"""A graph seen as ATen operators, with what it takes to edit it safely: aliases, writes and modes."""

from __future__ import annotations

import contextlib
import logging
import operator
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import fx

from ..compat.fakes import faking, is_plain
from ..compat.nodes import ENTER_AUTOCAST, EXIT_AUTOCAST, was_erased
from ..compat.operators import Operator, written_arguments
from ..compat.symbols import is_static, symbolic
from ..compat.tensors import storage_id, was_written
from ..compat.trees import tree_leaves
from . import calls, dtensors, transforms
from .calls import example
from .modes import Mode, modes_of
from .templates import SYMBOLIC, Template, make_template, signature

aten = torch.ops.aten
log = logging.getLogger("attnrewrite")
ORIGIN, RESTATED = "attnrewrite_origin", "attnrewrite_restated"  # see `rewriting/restating.py`
FLEX = "attnrewrite_flex"  # marks the nodes that spell out a call of `flex_attention`
WINDOWS = "attnrewrite_windows"  # marks a product whose windows are ours, and must never be copied out
OTHER_OPERANDS = "attnrewrite_other_operands"  # marks a restated product that reads other tensors than its original
CANCELS = "attnrewrite_cancels"  # on a float32 product whose result may cancel: the half precision of its original
MATH_PATH = "attnrewrite_math_path"  # see `math_path.py`
NEEDS_GRAD = "attnrewrite_needs_grad"  # where the example value does not tell. A copy of the graph keeps it
INHERITED = (
    "stack_trace",
    "nn_module_stack",
    "source_fn_stack",
    "custom",
    ORIGIN,
    RESTATED,
    FLEX,
    WINDOWS,
    OTHER_OPERANDS,
    MATH_PATH,
)


@dataclass(eq=False)
class Storage:
    """The nodes whose tensors share memory."""

    nodes: dict[fx.Node, None] = field(default_factory=dict)
    written: bool = False  # by Dynamo's own run of the graph
    reshapers: list[fx.Node] = field(default_factory=list)  # see `calls.RESHAPERS`
    detached: set[fx.Node] = field(default_factory=set)  # those of the nodes that stop the gradient
    suspects: list[fx.Node] | None = None  # in order, the users that are not yet known to leave it alone
    writers: set[fx.Node] = field(default_factory=set)  # those of them that are known to write it

    def may_be_written_by(self, user: fx.Node) -> bool:
        if isinstance(user.target, Operator):
            return bool(written_arguments(user.target))
        return self.written or calls.may_write(user)


class Program:
    """Nodes are expanded to ATen in place and on demand, so that only the neighbourhood of an attention is traced."""

    def __init__(
        self, graph: fx.Graph, mode: Mode, templates: dict[Hashable, Template | None], frozen_masks: bool = False
    ) -> None:
        self.graph, self.frozen_masks = graph, frozen_masks
        self.modes = modes_of(graph, mode)
        self._templates = templates
        self._replaced: dict[fx.Node, fx.Node] = {}
        self._storages: dict[fx.Node, Storage] = {}
        self._views: dict[tuple[fx.Node, fx.Node], fx.Node] = {}
        self._any_tensor: Any = None
        self.size_holders: dict[Any, fx.Node] = {}  # see `sizes.py`
        self.by_products: list[fx.Node] = []  # that matching has added; those that stay unused are pruned
        self.distance_vectors: dict[Hashable, fx.Node] = {}  # see `distances.py` in `patterns/lifting/`
        self.later_shifts: dict[fx.Node, set[fx.Node] | None] = {}  # see `cancelling.py` in `patterns/core/`
        known: dict[int, Storage] = {}
        for node in graph.nodes:
            transforms.show_plain(node)
            dtensors.show_whole(node)
            if is_plain(example(node)):
                self._any_tensor, own = example(node), dtensors.own_example(node)
                self._join(node, known.setdefault(storage_id(dtensors.held(own)), Storage()))
                self._storages[node].written |= was_written(own)
            if node.op.startswith("call") and calls.name_of(node) in calls.RESHAPERS and node.args:
                self.storage(node.args[0]).reshapers.append(node)
        self.is_stored = False
        for node in transforms.with_tangents(self.modes, {x for x, at in self._storages.items() if at.written}):
            node.meta[NEEDS_GRAD] = True

    def storage(self, node: fx.Node) -> Storage:
        return self._storages.get(node) or Storage({node: None})

    def _join(self, node: fx.Node, storage: Storage) -> None:
        self._storages[node] = storage
        storage.nodes[node] = None
        if calls.detaches(node):
            storage.detached.add(node)

    @cached_property
    def lengths(self) -> set[Any]:
        """The sympy expressions that are the length of an axis, and the `n` of one such as `2 * n + 1`."""
        tensors = filter(is_plain, map(example, self.graph.nodes))
        found = {symbolic(n) for x in tensors for n in x.shape if isinstance(n, torch.SymInt)}
        return found.union(*(x.free_symbols for x in found if len(x.free_symbols) == 1 and x.is_polynomial()))

    def needs_grad(self, node: fx.Node) -> bool:
        """In forward mode, one that may have a tangent counts too."""
        return node.meta.get(NEEDS_GRAD, getattr(example(node), "requires_grad", False))

    def trains(self, node: fx.Node) -> bool:
        """Whether autograd records it."""
        return self.needs_grad(node) and self.modes[node].grad

    def _inherits_gradient(self, node: fx.Node) -> bool:
        mode = self.modes[node]
        tracked = ((mode.grad or mode.forward_ad) and not calls.detaches(node)) or calls.name_of(node).endswith("_")
        return calls.is_differentiable(example(node)) and tracked and any(map(self.needs_grad, calls.data_inputs(node)))

    def assume_gradients(self) -> None:
        """For a stored program, any input of which may need a gradient later."""
        self.is_stored = True
        for node in self.graph.nodes:
            given = isinstance(example(node), torch.Tensor) and (
                not node.op.startswith("call") or self.storage(node).written
            )
            node.meta[NEEDS_GRAD] = calls.is_differentiable(example(node)) if given else self._inherits_gradient(node)

    def current(self, node: fx.Node) -> fx.Node:
        """The node that stands for one that has been expanded or replaced."""
        while node in self._replaced:
            node = self._replaced[node]
        return node

    # Expansion

    def lower(self, node: fx.Node) -> fx.Node:
        """The same value as an ATen node where that is possible; else the node itself."""
        while True:
            node = self.current(node)
            whole = node.all_input_nodes[0] if calls.is_item_of_tuple(node) else node
            if dtensors.is_replication(node) and not self.needs_grad(node):
                node = node.all_input_nodes[0]
            elif not self.expand(whole):
                return node

    def expand(self, node: fx.Node) -> list[fx.Node] | None:
        """Replaces the node by its ATen operators. Returns them and its results, or None if it stays."""
        template = self._template_of(node)
        if template is None:
            return None
        unpacked = isinstance(template.result, tuple | list)
        if unpacked and not all(calls.is_item_of_tuple(x) and isinstance(x.args[1], int) for x in node.users):
            return None
        if unpacked and any(isinstance(x, tuple | list) for x in template.result):
            return None
        if (sharded := self._on_dtensors(template, node)) is None:
            return None
        copies = self.splice(template, node.all_input_nodes, node)
        for step in template.steps if sharded else ():
            dtensors.mark(copies[step], sharded[step])
        results = [(x, template.result[x.args[1]]) for x in node.users] if unpacked else [(node, template.result)]
        for old, new in results:
            if new is not None:
                self.replace(old, copies[new])
            if old is not node:
                self.erase(old)
        self.erase(node)
        return [copies[x] for x in (*template.steps, *tree_leaves(template.result)) if x is not None]

    def _on_dtensors(self, template: Template, node: fx.Node) -> dict[fx.Node, Any] | None:
        """Empty for a node that reads none, and None if the trace does not suit them."""
        if not any(calls.WHOLE in x.meta for x in node.all_input_nodes):
            return {}
        try:
            with self.tracing(node), torch.no_grad():
                return dtensors.values_in(template, node)
        except Exception as error:
            log.debug("%s stays opaque: %s", node.name, error)
            return None

    def _template_of(self, node: fx.Node) -> Template | None:
        if calls.is_aten(node) or not calls.is_traceable(node) or calls.is_item_of_tuple(node):
            return None
        if isinstance(example(node), torch.Tensor):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda x: self._unpack_shape(x, node))
            _spell_out_sizes(node)
        inputs, result = node.all_input_nodes, example(node)
        values = [example(x) for x in inputs]
        if not all(is_plain(x) or isinstance(x, (*SYMBOLIC, int, float)) for x in values):
            return None
        if not all(x is None or is_plain(x) for x in tree_leaves(result)):
            return None
        if any(self.storage(x).reshapers for x in (node, *inputs)):
            return None
        mode = self.modes[node]
        shape_of_call = repr(fx.map_arg((node.args, node.kwargs), lambda x: f"%{inputs.index(x)}"))
        key = (node.target, shape_of_call, signature(values), mode.autocasts)
        if key not in self._templates:
            try:
                with self.tracing(node), torch.no_grad():
                    traced = make_template(lambda *xs: calls.run(node, dict(zip(inputs, xs, strict=True))), values)
            except Exception as error:  # the node stays opaque, which costs a match at worst
                log.debug("%s stays opaque: %s", node.name, error)
                traced = None
            self._templates[key] = traced
        template = self._templates[key]
        return template if template and _agrees(template, result) else None

    def _unpack_shape(self, argument: fx.Node, user: fx.Node) -> Any:
        """A dynamic `x.shape` that is passed whole becomes a tuple of its sizes, which can be traced."""
        shape = example(argument)
        if not isinstance(shape, tuple) or not all(isinstance(n, int | torch.SymInt) for n in shape):
            return argument
        return tuple(
            n if isinstance(n, int) else self.insert(operator.getitem, (argument, dim), {}, n, user)
            for dim, n in enumerate(shape)
        )

    @contextlib.contextmanager
    def tracing(self, at: fx.Node) -> Iterator[None]:
        """A context for computing on example values as the graph would at that node."""
        with faking(self._any_tensor), self.modes[at].autocasting():
            yield

    @contextlib.contextmanager
    def without_autocast(self, at: fx.Node, device: torch.device) -> Iterator[None]:
        """What is inserted ahead of the node meanwhile runs in a region that switches autocast off."""
        mode, region = self.modes[at], (device.type, None, False, None)
        entry = self.insert(ENTER_AUTOCAST, region, {}, None, at)
        self.modes[at] = replace(mode, autocasts=(*mode.autocasts, region))
        yield
        self.insert(EXIT_AUTOCAST, (entry,), {}, None, at)
        self.modes[at] = mode

    def template(self, key: Hashable, fn: Callable[..., Any], inputs: Sequence[fx.Node], at: fx.Node) -> Template:
        """Traces new code. `key` must say everything about `fn`."""
        values = [self.value(x) for x in inputs]
        key = (key, signature(values), self.modes[at])
        template = self._templates.get(key)
        if template is None:
            with self.tracing(at), torch.set_grad_enabled(self.modes[at].grad):
                template = self._templates[key] = make_template(fn, values)
        return template

    def value(self, node: fx.Node) -> Any:
        """The example value, with the right `requires_grad`."""
        value = example(node)
        if isinstance(value, torch.Tensor) and value.requires_grad != self.needs_grad(node):
            with self.tracing(node):
                return value.detach().requires_grad_(self.needs_grad(node))
        return value

    # Editing

    def splice(
        self,
        template: Template,
        inputs: Sequence[fx.Node],
        before: fx.Node,
        share: Callable[[fx.Node], fx.Node] = lambda node: node,
    ) -> dict[fx.Node, fx.Node]:
        """Copies a template into the graph. `share` may trade each new node for an earlier one."""
        copies = dict(zip(template.inputs, inputs, strict=True))
        storages = {storage_id(example(x)): self.storage(copy) for x, copy in copies.items() if is_plain(example(x))}
        for step in template.steps:
            args, kwargs = fx.map_arg((step.args, step.kwargs), copies.__getitem__)
            value = example(step)
            storage = storages.setdefault(storage_id(value), Storage()) if is_plain(value) else None
            copies[step] = share(self.insert(step.target, args, kwargs, value, before, storage))
        return copies

    def spell(self, key: Hashable, fn: Callable[..., Any], inputs: Sequence[fx.Node], at: fx.Node) -> Any:
        """Inserts the trace of `fn(*inputs)` ahead of a node, and gives the node or nodes of its result."""
        inputs = [self.current(x) for x in inputs]
        template = self.template(key, fn, inputs, at)
        return fx.map_arg(template.result, self.splice(template, inputs, at).__getitem__)

    def add_by_product(self, template: Template, inputs: Sequence[fx.Node], before: fx.Node) -> fx.Node:
        """Splices code that a site may come to need, and gives its result."""
        self.by_products.append(self.splice(template, inputs, before)[template.result])
        return self.by_products[-1]

    def insert(
        self, target: Any, args: Any, kwargs: Any, value: Any, before: fx.Node, storage: Storage | None = None
    ) -> fx.Node:
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, tuple(args), dict(kwargs))
        node.meta = {key: before.meta[key] for key in INHERITED if key in before.meta} | {"example_value": value}
        self.modes[node] = self.modes[before]
        if is_plain(value):
            self._join(node, storage or Storage())
        node.meta[NEEDS_GRAD] = self._inherits_gradient(node)
        for read in set(map(self.storage, node.all_input_nodes)):
            if read.suspects is not None and read.may_be_written_by(node):
                insort(read.suspects, node)
        return node

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        """`new` takes over the users of `old`, and its aliases."""
        old.replace_all_uses_with(new)
        self._replaced[old] = new
        if NEEDS_GRAD in new.meta and new not in old.all_input_nodes:
            new.meta[NEEDS_GRAD] = self.needs_grad(old)
        if self.storage(new) is not (storage := self.storage(old)):
            storage.suspects = None
            for alias in list(self.storage(new).nodes):
                self._join(alias, storage)

    def erase(self, node: fx.Node) -> None:
        self.storage(node).nodes.pop(node, None)
        self.storage(node).detached.discard(node)
        for read in node.all_input_nodes:
            self.storage(read).writers.discard(node)
        self.graph.erase_node(node)

    def is_erased(self, node: fx.Node) -> bool:
        return was_erased(node)

    # Writes

    def written_by(self, node: fx.Node) -> list[fx.Node] | None:
        """The inputs that the node changes in place, or None if that cannot be told."""
        if isinstance(node.target, Operator):
            named = calls.arguments(node)
            names = ["input" if name == "self" else name for name in written_arguments(node.target)]
            return [x for x in tree_leaves([named[name] for name in names]) if isinstance(x, fx.Node)]
        numeric = isinstance(example(node), (*SYMBOLIC, int, float, torch.Size)) and calls.name_of(node) != "item"
        if numeric or calls.is_item_of_tuple(node) or not node.op.startswith("call"):
            return []
        template = self._template_of(node)
        return [node.all_input_nodes[n] for n in template.written] if template else None

    def writers(self, node: fx.Node, after: fx.Node | None = None, before: fx.Node | None = None) -> list[fx.Node]:
        """The nodes strictly between two others that may change this tensor, in order."""
        storage = self.storage(self.current(node))
        if storage.suspects is None:
            users = {user for alias in storage.nodes for user in alias.users}
            storage.suspects = sorted(filter(storage.may_be_written_by, users))
        start = 0 if after is None else bisect_right(storage.suspects, after)
        end = len(storage.suspects) if before is None else bisect_left(storage.suspects, before)
        found = [x for x in storage.suspects[start:end] if x in storage.writers or self._may_change(x, storage)]
        storage.suspects[start:end] = found
        return found

    def _may_change(self, user: fx.Node, storage: Storage) -> bool:
        written = [] if self.is_erased(user) else self.written_by(user)
        if any(self.storage(x) is storage for x in written or ()):
            storage.writers.add(user)
        return written is None or user in storage.writers

    def as_read(self, node: fx.Node, reader: fx.Node) -> fx.Node | None:
        """The ATen node that last set the tensor, as `reader` sees it; None if no one node did."""
        while True:
            node = self.lower(node)
            writers = self.writers(node, node, reader)
            if not writers:
                return node
            last, storage = writers[-1], self.storage(node)
            if storage.detached and any(map(self.needs_grad, storage.nodes)):
                return None  # the aliases share values but not gradients
            if calls.is_aten(last):
                return self._seen_as(last, node) if self.written_by(last) == last.all_input_nodes[:1] else None
            if self.expand(last) is None:
                return None

    def _seen_as(self, writer: fx.Node, node: fx.Node) -> fx.Node | None:
        """The writer's result in the shape of `node`, if the two are views of exactly the same elements."""
        have, want = example(writer), example(node)
        if have is None or signature((have.dtype, have.storage_offset())) != signature(
            (want.dtype, want.storage_offset())
        ):
            return None
        dims, wanted = ([signature(dim) for dim in zip(x.shape, x.stride(), strict=True)] for x in (have, want))
        if dims == wanted:
            return writer
        if (writer, node) not in self._views:
            if len(set(dims)) == len(dims) == len(wanted) and set(dims) == set(wanted):
                view, argument = aten.permute.default, [dims.index(dim) for dim in wanted]
            elif _is_static_and_contiguous(have) and _is_static_and_contiguous(want) and have.numel() == want.numel():
                view, argument = aten.view.default, [int(size) for size in want.shape]
            else:
                return None
            self._views[writer, node] = self.insert(
                view, (writer, argument), {}, want, writer.next, self.storage(writer)
            )
            self.modes[dtensors.mark(self._views[writer, node], dtensors.of(node))] = self.modes[writer]
        return self._views[writer, node]


def _spell_out_sizes(node: fx.Node) -> None:
    """A size that is given as a tensor, such as `torch.div(64, 8)`, cannot be traced, though Dynamo knew its value."""
    if calls.name_of(node) in ("view", "reshape") and node.args and all(map(is_static, shape := example(node).shape)):
        sizes = tree_leaves([node.args[1:], node.kwargs])
        if any(isinstance(example(x), torch.Tensor) for x in sizes):
            node.args, node.kwargs = (node.args[0], tuple(map(int, shape))), {}


def _is_static_and_contiguous(x: torch.Tensor) -> bool:
    return all(map(is_static, x.shape)) and x.is_contiguous()


def _agrees(template: Template, result: Any) -> bool:
    """Whether a trace gives what Dynamo saw, which it does not if it ran in another mode or depends on data."""

    def outline(values: Any) -> list[Any]:
        return [x if x is None else (signature(x.shape), x.dtype, x.device) for x in map(example, tree_leaves(values))]

    plain_steps = all(x.op == "call_function" and not x.meta.get("unbacked_bindings") for x in template.steps)
    return plain_steps and outline(template.result) == outline(result)
