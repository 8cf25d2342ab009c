"""The operator pair behind every provider that brings its own forward and backward pass.

It exists twice. A captured graph replays launches, and so would freeze a value that a pass reads on the host. Such
calls go through the second pair, whose tag makes Inductor leave it out of CUDA and NPU graphs.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .bindings import Binding, bind
from .calls import Gradients, Inputs, Results, Upstream, split_arguments
from .derivatives.backward import differentiable_gradients, goes_further
from .derivatives.request import Request
from .library import Function, define, without_derivative

INPUTS = "str route, Tensor q, Tensor k, Tensor v, Tensor? sink, Tensor[] tensors, SymInt[] sizes, Tensor[] summaries, Tensor? seed"  # noqa: E501
UPSTREAM = "Tensor? out, Tensor stats, Tensor grad, Tensor? lse_grad, int[] learned"


def _forward(route: str, *arguments: Any) -> list[Tensor]:
    return bind(route).forward(*arguments)


def _backward(route: str, *arguments: Any) -> list[Tensor]:
    return bind(route).backward(*arguments)


def _empty_results(route: str, *arguments: Any) -> list[Tensor]:
    binding = bind(route)
    return binding.provider.allocate(binding.route, Inputs(*arguments)).as_list()


def _empty_gradients(route: str, *arguments: Any) -> list[Tensor]:
    inputs, upstream = split_arguments(arguments)
    return Gradients.empty(inputs.operands, upstream.learned, bind(route).route.remainders).as_list()


def _recorded(backward: Function, run: Function, route: str, *arguments: Any) -> list[Tensor]:
    return recorded_for((x := Inputs(*arguments)).v, run, backward, route, x)


def recorded_for(values: Tensor, run: Function, backward: Function, route: str, x: Inputs) -> list[Tensor]:
    """`values` gets the gradient of `x.v`, which may be a rounded copy of it."""
    return list(_Attention.apply((run, backward, route, x), x.q, x.k, values, x.sink, *x.tensors))


class _Attention(torch.autograd.Function):
    """Autograd sees no tensor in a list, so those that may need a gradient follow the call once more."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Function, Function, str, Inputs], *differentiable: Any) -> tuple[Tensor, ...]:
        run, ctx.operator, ctx.route, inputs = call
        binding = bind(ctx.route)
        results = Results.from_list(binding.route, run(ctx.route, *inputs))
        ctx.sizes, ctx.captured = inputs.sizes, len(inputs.tensors)
        ctx.learned = [n for n, x in enumerate(inputs.tensors) if x.requires_grad]
        ctx.mark_non_differentiable(*(x for x in (results.stats, results.spare, results.peak) if x is not None))
        ctx.set_materialize_grads(False)  # or it would fill a tensor with zeros for each of those
        keeps_output = binding.provider.keeps_output(binding.route.spec, inputs.operands)
        out = (results.spare if binding.route.spare else results.out) if keeps_output else None
        ctx.save_for_backward(inputs.seed, out, results.stats, *inputs[:4], *inputs.tensors, *inputs.summaries)
        return tuple(results.as_list())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        binding = bind(ctx.route)
        upstream = Results.from_list(binding.route, grads)
        seed, out, stats, q, k, v, sink, *rest = ctx.saved_tensors
        inputs = Inputs(q, k, v, sink, rest[: ctx.captured], ctx.sizes, rest[ctx.captured :], seed)
        grad = q.new_zeros((*q.shape[:3], v.size(3))) if upstream.out is None else upstream.out
        given = Upstream(out, stats, grad, upstream.lse, ctx.learned)
        ordinary = partial(_gradients, ctx.operator, ctx.route, inputs, given)
        if not (goes_further(grad, upstream.lse) and _has_any_derivative(binding, inputs)):
            return None, *ordinary()
        request = Request.of(binding.route, inputs.operands, seed)
        return None, *differentiable_gradients(request, (grad, upstream.lse), ctx.needs_input_grad[1:], ordinary)


def _gradients(operator: Function, route: str, inputs: Inputs, upstream: Upstream) -> list[Tensor | None]:
    dq, dk, dv, *more = operator(route, *inputs, *upstream)
    dv = dv.float() + more.pop().float() if bind(route).route.remainders else dv
    dsink = None if inputs.sink is None else more.pop(0)
    dtensors = [more.pop(0).to(x.dtype) if n in upstream.learned else None for n, x in enumerate(inputs.tensors)]
    return [dq, dk, dv, dsink, *dtensors]


def _has_any_derivative(binding: Binding, inputs: Inputs) -> bool:
    """Sites with peaks or remainders were matched for their first derivatives. A stand-in's draws are not on record."""
    route, lacks_its_mask = binding.route, binding.provider.summaries_replace_the_mask and inputs.summaries
    return not (lacks_its_mask or route.with_peak or route.remainders or (route.spec.dropout and binding.stand_ins))


def _define_pair(name: str, *tags: torch.Tag) -> Function:
    """Gives the forward operator."""
    schema = f"{name}_backward({INPUTS}, {UPSTREAM}) -> Tensor[]"
    backward = define(schema, _backward, _empty_gradients, without_derivative, *tags)
    return define(f"{name}({INPUTS}) -> Tensor[]", _forward, _empty_results, partial(_recorded, backward), *tags)


CAPTURABLE = _define_pair("attention")
BACKWARD = torch.ops.attnrewrite.attention_backward.default
UNCAPTURED = _define_pair("attention_uncaptured", torch.Tag.cudagraph_unsafe)
