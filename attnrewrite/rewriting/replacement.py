"""Builds the nodes that stand in for one matched attention."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor, fx

from ..capture import Program, calls, dtensors
from ..capture.calls import example
from ..capture.program import OTHER_OPERANDS
from ..capture.sizes import size_node, size_nodes
from ..capture.templates import signature, stand_in
from ..compat.operators import Operator
from ..kernels import Provider, Target
from ..patterns import Match, Wiring
from ..patterns.consumers import wanted_order
from ..planning.options import Options
from ..runtime.snapshots import SNAPSHOT
from ..spec import AttentionSpec, Operands
from ..spec.evaluate import Block, evaluate_size
from ..spec.expr import QUERY, find, is_pairwise
from .empty_rows import empty_rows, may_have_nan_rows
from .exposure import Exposure, kept_by
from .peaks import with_gradient

aten = torch.ops.aten


class Implementation(Protocol):
    """What the pass needs of the code that replaces a site. `Provider` has these members, and explains them."""

    @property
    def takes_snapshots(self) -> bool: ...

    @property
    def writes_a_spare_output(self) -> bool: ...

    @property
    def reads_half_sinks(self) -> bool: ...

    def keeps_output(self, spec: AttentionSpec, operands: Operands) -> bool: ...

    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> Tensor: ...


def inputs_of(program: Program, match: Match) -> list[fx.Node]:
    sizes = [cast(fx.Node, size_node(program, symbol, match.site)) for symbol in match.sizes]
    return [*map(program.current, (*match.qkv, *match.tensors)), *sizes]


def values_of(program: Program, match: Match) -> list[Any]:
    """The example values of `inputs_of`; of a DTensor, this rank's part."""
    nodes = inputs_of(program, match)
    values = [program.value(x) for x in nodes]
    for n, take in enumerate(match.shard.takes if match.shard else ()):
        values[n] = _part_of(program, nodes[n], take)
    return values


def _part_of(program: Program, node: fx.Node, take: dtensors.Take) -> Any:
    if not isinstance(example(node), Tensor):
        return example(node)
    with program.tracing(node), torch.no_grad():
        part = dtensors.held(dtensors.local_part(dtensors.own_example(node), *take))
        return stand_in(part).requires_grad_(program.needs_grad(node))


def target_of(program: Program, match: Match, options: Options) -> Target:
    """Timing is off in deterministic mode, as another tile would round otherwise."""
    mode = program.modes[match.second]
    target = Target.of(example(match.second).device, mode.checkpointed)
    tunes = options.tunes and bool(target.capability or target.amd) and not target.deterministic
    shard, any_address = match.shard.number if match.shard else None, options.compiler != "inductor"
    target = replace(target, transformed=mode.transformed, differentiated=mode.differentiated, samples=mode.samples)
    return replace(
        target, tunes=tunes and not mode.transformed, on_mesh=mode.on_mesh, shard=shard, any_address=any_address
    )


def make_operands(match: Match, values: Sequence[Any], half_sinks: bool = False) -> Operands:
    """The kernel's view of the values of `inputs_of`."""
    wiring, split = match.wiring, 3 + len(match.tensors)
    sizes = list(values[split:])
    axes = _axis_sizes(match, values)
    casts = map(_cast, values, (wiring.dtype, wiring.dtype, torch.float32 if wiring.unrounded else wiring.dtype))
    q, k, v = (arrange(x, axes) for arrange, x in zip(wiring.inputs, casts, strict=True))
    tensors = [on_device(x, q.device) for x in values[3:split]]
    sink = None
    if wiring.sink:
        rows = Block.whole((*q.shape[:3], 1), tensors, sizes, q.device)
        spares_a_cast = half_sinks and wiring.sink.op == "load" and _is_constant_of(q.dtype, tensors[wiring.sink.value])
        sink = (rows.as_stored if spares_a_cast else rows)(wiring.sink)[..., 0].expand(q.shape[:3])
    used = [len({x.value for x in find(op, *wiring.spec.all_formulas)}) for op in ("load", "size")]
    return Operands(q, k, v, sink, tensors[: used[0]], sizes[: used[1]])


def _is_constant_of(dtype: torch.dtype, x: Tensor) -> bool:
    return x.dtype == dtype and not (x.requires_grad and torch.is_grad_enabled())


def _axis_sizes(match: Match, values: Sequence[Any]) -> list[Any]:
    return [evaluate_size(size, values[3 + len(match.tensors) :]) for size in match.wiring.axis_sizes]


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def on_device(x: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(x, Tensor):
        return x if x.device == device else x.to(device)
    if isinstance(x, int | torch.SymInt):
        return torch.scalar_tensor(x, dtype=torch.int64, device=device)
    return torch.ones((), dtype=torch.float32, device=device) * x  # PyTorch would guard on the float of `scalar_tensor`


def in_order(out: Tensor, order: tuple[int, ...]) -> Tensor:
    """Later views rely on the strides. This copies only if the kernel could not follow the wish."""
    back = [order.index(dim) for dim in range(out.ndim)]
    if back == sorted(back):  # a view among a graph's outputs costs the host time in each call
        return aten.contiguous.default(out)
    return aten.contiguous.default(out.permute(order)).permute(back)


class Built(NamedTuple):
    out: fx.Node
    state: list[fx.Node]  # on request the other fields of `State`, and then the zeros of `peaks.py`


@dataclass(frozen=True)
class _Recipe:
    wiring: Wiring
    provider: Implementation
    target: Target
    order: tuple[int, ...]  # of the result's dimensions in memory
    restores_nan: bool  # in the rows that have no key
    with_state: bool
    peak_has_gradient: bool

    def __call__(self, match: Match, values: Sequence[Any]) -> tuple[Tensor, ...]:
        """The result, and then the rest of the state on request."""
        wiring, operands = self.wiring, make_operands(match, values, self.provider.reads_half_sinks)
        arguments, rest = (wiring.spec, operands, self.target, self._heads_last()), list[Tensor]()
        if self.with_state:
            provider = cast(Provider, self.provider)
            out, *rest = state = provider.state(*arguments)
            if self.peak_has_gradient:
                rest.append(with_gradient(state.peak, provider, *arguments[:3]))
        else:
            out = self.provider.call(*arguments)
        if self.restores_nan:
            out = out.masked_fill(empty_rows(wiring.spec, operands), math.nan)
        return in_order(_cast(wiring.result(out, _axis_sizes(match, values)), wiring.result_dtype), self.order), *rest

    def _heads_last(self) -> bool:
        _, heads, queries, _ = self.wiring.result.source
        in_memory = [axis for dim in self.order for axis in self.wiring.result.target[dim]]
        return bool(heads and queries) and in_memory.index(queries[0]) < in_memory.index(heads[0])


def _is_scaled_later(match: Match) -> bool:
    """Whether nobody sees its output as the kernel gives it."""
    return bool(match.state.reductions[0].row.shift if match.state else match.place)


class Replacer:
    """Remembers what it computed from masks alone, so that layers with the same mask share that work."""

    def __init__(self, program: Program, for_a_file: bool, looks_for_nan: bool) -> None:
        self.program, self.for_a_file, self.looks_for_nan = program, for_a_file, looks_for_nan
        self._exposure = Exposure(program)
        self._shared: dict[Hashable, fx.Node] = {}

    def restores_nan(self, match: Match) -> bool:
        return (
            self.looks_for_nan
            and not _is_scaled_later(match)
            and may_have_nan_rows(match.wiring.spec, match.wiring.original)
        )

    def build(
        self,
        match: Match,
        operands: Operands,
        provider: Implementation,
        target: Target,
        slices_ahead_of: int | None = None,
    ) -> Built:
        """Inserts the replacement ahead of the match's site.

        The result of a joined loop has a first axis for its slices. In memory, that may go ahead of any other.
        """
        program, site = self.program, match.site
        needs_copies = program.needs_grad(match.second) and program.modes[site].grad and not provider.takes_snapshots
        keeps_output = needs_copies and not (_is_scaled_later(match) or match.wiring.unrounded or target.transformed)
        keeps_output = keeps_output and provider.keeps_output(match.wiring.spec, operands)
        escapes = keeps_output and self._exposure.escapes(*(x.end for x in match.siblings or [match]))
        if escapes and provider.writes_a_spare_output:  # which costs less than a copy
            target, keeps_output = replace(target, output_may_change=True), False
        order, with_state = wanted_order(program, match.end), bool(match.place)
        if match.siblings:
            place = 0 if slices_ahead_of is None else (*order, len(order)).index(slices_ahead_of)
            order = (*(dim + 1 for dim in order[:place]), 0, *(dim + 1 for dim in order[place:]))
        recipe = _Recipe(
            match.wiring, provider, target, order, self.restores_nan(match), with_state, match.peak_has_gradient
        )
        inputs = sources = inputs_of(program, match)
        if match.shard:
            inputs = [*map(partial(self._take, site), sources, match.shard.takes), *sources[len(match.shard.takes) :]]
        if self.for_a_file:
            self._assert_dtypes(match, inputs[3:])
        if needs_copies:
            inputs = self._with_safe_inputs(match, inputs)
        template = program.template(recipe, lambda *values: recipe(match, values), inputs, site)
        result, wanted = example(template.result[0]), example(match.end)
        if (not match.shard and result.shape[bool(match.siblings) :] != wanted.shape) or result.dtype != wanted.dtype:
            raise AssertionError(f"the replacement gives {result}, and the original {wanted}")
        own = set(inputs[:3])
        copies = program.splice(template, inputs, site, lambda node: self._share(node, own))
        result, *state = (copies[x] for x in template.result)
        if keeps_output and escapes and self.for_a_file:  # PyTorch's own operator, and a copy that Inductor keeps
            result = self._apply(aten.clamp_min.default, result, site, -math.inf)
        elif keeps_output:
            result = self._copy(result, match.end, site, escapes)
        if shard := match.shard:
            shape = size_nodes(program, wanted.shape, site)
            args = result, program.current(shard.like), shape, recipe.order, shard.have, shard.want
            result = dtensors.mark(program.insert(dtensors.assembled, args, {}, wanted, site), dtensors.of(match.end))
        return Built(result, state)

    def _assert_dtypes(self, match: Match, tensors: list[fx.Node]) -> None:
        """An export runs on other dtypes than its example's, but formulas hold the arithmetic of just those.

        Floats may change, as under `half()`, unless those of a query meet those of a key, as timestamps do.
        """
        loads = [x for x in find("load", *match.wiring.spec.all_formulas) if not is_pairwise(x)]
        of_queries = any(x.kind == "float" and x.uses(QUERY) for x in loads)
        fixed = {x.value for x in loads if of_queries}
        for slot, node in enumerate(tensors):
            if isinstance(value := example(node), Tensor) and (slot in fixed or not value.is_floating_point()):
                check = aten._assert_tensor_metadata.default, (node,), {"dtype": value.dtype}
                self._share(self.program.insert(*check, None, match.second), set())

    def _take(self, site: fx.Node, node: fx.Node, take: dtensors.Take) -> fx.Node:
        if dtensors.of(node) is None and not take.slices:
            return node
        value, storage = _part_of(self.program, node, take), self.program.storage(node)
        return self._share(self.program.insert(dtensors.local_part, (node, *take), {}, value, site, storage), set())

    def _with_safe_inputs(self, match: Match, inputs: list[fx.Node]) -> list[fx.Node]:
        """Kernels keep their inputs for the backward pass, so they get a copy of each that may change before then."""
        program, site, safe = self.program, match.site, []
        for n, (node, source) in enumerate(zip(inputs, inputs_of(program, match), strict=True)):
            value, is_qkv = example(node), n < 3
            is_on_device = isinstance(value, Tensor) and value.device == example(match.second).device
            if is_on_device and not (is_qkv and value.dtype != match.wiring.dtype):  # else `make_operands` copies it
                recomputed = program.modes[site].checkpointed  # by the original too, from the edited tensor
                exposed = not recomputed and self._exposure.is_exposed(source)
                node = self._copy(node, source, site, exposed and not (is_qkv and self._was_kept(match, source)))
            safe.append(node)
        return safe

    def _was_kept(self, match: Match, source: fx.Node) -> bool:
        """Whether the original keeps the very memory that the caller has, and no copy such as `q * scale`."""
        program = self.program
        if self._exposure.is_exposed_copy(source) or any(OTHER_OPERANDS in x.meta for x in (match.first, match.second)):
            return False
        kept = (x for product in {match.first, match.second} for x in kept_by(program, product))
        return any(program.storage(x) is program.storage(source) for x in kept)

    def _copy(self, node: fx.Node, original: fx.Node, site: fx.Node, exposed: bool) -> fx.Node:
        """A copy, if the graph's caller or the graph itself may edit the original. For the latter `clone` will do."""
        if not exposed and not self.program.writers(original, after=site):
            return node
        return self._apply(SNAPSHOT if exposed and not self.for_a_file else aten.clone.default, node, site)

    def _apply(self, operator: Operator, node: fx.Node, site: fx.Node, *numbers: float) -> fx.Node:
        with self.program.tracing(site):
            value = operator(example(node).detach(), *numbers)
        return self._share(self.program.insert(operator, (node, *numbers), {}, value, site), set())

    def _share(self, node: fx.Node, own: set[fx.Node]) -> fx.Node:
        """`own` grows to hold what derives from this layer's queries, keys and values."""
        program = self.program
        if calls.is_random(node) or own.intersection(calls.data_inputs(node)):
            own.add(node)
            return node
        symbolic = isinstance(example(node), torch.SymInt)
        key = (
            (signature(example(node)),)
            if symbolic
            else (node.target, repr((node.args, node.kwargs)), program.modes[node])
        )
        earlier = self._shared.get(key)
        if earlier is None or program.is_erased(earlier) or not earlier < node or self._overwritten(earlier, node):
            self._shared[key] = node
            return node
        program.erase(node)
        return earlier

    def _overwritten(self, earlier: fx.Node, node: fx.Node) -> bool:
        return any(self.program.writers(x, earlier, node) for x in calls.data_inputs(node))
