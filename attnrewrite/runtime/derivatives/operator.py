"""The operator for derivatives. It differentiates and batches itself, at any level of `torch.func`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat.autograd import OneLevelFunction, apply_at_this_level, has_tangents, needs_gradient, primal_and_tangent
from ...compat.dynamo import eager_unless_inlined
from ..calls import parse_route, route_text
from ..library import LIBRARY, Function, register
from . import batching, rules
from .request import FIRST_CAPTURED, Derived, Request
from .running import answer

ARGUMENTS = (
    "str route, Tensor q, Tensor k, Tensor v, Tensor? sink, Tensor[] tensors, SymInt[] sizes, Tensor? seed, "
    "Tensor[] directions, int[] places, Tensor? grad, Tensor? lse_grad, int[] wanted"
)


def derive(request: Request) -> Derived:
    operator = UNCAPTURED if request.spec.dropout or request.spec.jagged else CAPTURABLE  # `tiled` reads on the host
    return Derived.from_list(request, operator(*_arguments(request)))


def recorded(request: Request, results: Derived, tangents: Sequence[Tensor] = ()) -> Derived:
    """Tells autograd that these answer the request. A result that nobody will use may be None."""
    known = request, results.as_list(), tangents
    return Derived.from_list(request, apply_at_this_level(_Recorded, known, *request.differentiable))


def _arguments(request: Request) -> tuple[Any, ...]:
    """`places` says which direction each tensor belongs to, and which variable."""
    count, numbered = len(request.variables), list(enumerate(request.directions))
    moving = {place * count + n: x for place, direction in numbered for n, x in direction.items()}
    first = route_text(request.route), *request.operands, request.seed
    return *first, list(moving.values()), list(moving), *request.upstream, list(request.wanted)


def _request(route: str, *arguments: Any) -> Request:
    *first, tensors, sizes, seed, moving, places, grad, lse_grad, wanted = arguments
    count, directions = FIRST_CAPTURED + len(tensors), dict[int, dict[int, Any]]()
    for place, x in zip(places, moving, strict=True):
        directions.setdefault(place // count, {})[place % count] = x
    request = Request(parse_route(route), [*first, *tensors], sizes, seed)
    return request._replace(directions=[*directions.values()], upstream=(grad, lse_grad), wanted=wanted)


def _run(*arguments: Any) -> list[Tensor]:
    return answer(_request(*arguments)).as_list()


def _empty(*arguments: Any) -> list[Tensor]:
    return Derived.empty(_request(*arguments)).as_list()


@eager_unless_inlined
def _with_autograd(run: Function, *arguments: Any) -> list[Tensor]:
    request = _request(*arguments)
    if has_tangents(tensors := request.differentiable):
        primals, tangents = zip(*map(primal_and_tangent, tensors), strict=True)
        found = rules.with_tangents(derive, request.holding(primals), request.holding(tangents))
        return recorded(request, *found).as_list()
    results: list[Tensor] = run(*arguments)
    if torch.is_grad_enabled() and needs_gradient(*arguments):
        return recorded(request, Derived.from_list(request, results)).as_list()
    return results


class _Recorded(OneLevelFunction):
    """Its results and their tangents are known already, as one kernel gives both."""

    @staticmethod
    def forward(ctx: Any, known: tuple[Request, list[Any], Sequence[Any]], *tensors: Any) -> tuple[Any, ...]:
        request, results, tangents = known
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(request.seed, *tensors)
        ctx.outline, ctx.tangents = request.holding([None] * len(tensors))._replace(seed=None), tangents
        return tuple(results)

    @staticmethod
    def jvp(ctx: Any, *given: Any) -> tuple[Any, ...]:
        tangents, ctx.tangents = ctx.tangents, ()
        return tuple(tangents)

    @staticmethod
    @eager_unless_inlined
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        seed, *tensors = ctx.saved_tensors
        request, needs = ctx.outline.holding(tensors)._replace(seed=seed), ctx.outline.holding(ctx.needs_input_grad[1:])
        return None, *rules.gradients(derive, request, needs, Derived.from_list(request, grads))


def _under_vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
    """PyTorch gives a None for each argument that is no tensor, and for each item of such a list."""
    request, (_, *first, tensors, _, seed, moving, _, grad, lse_grad, _) = _request(*arguments), axes
    axes_of = request.holding([*first, *tensors, grad, lse_grad, *moving])._replace(seed=seed)
    return batching.mapped(derive, info.batch_size, request, axes_of)


def _define(name: str, *tags: torch.Tag) -> Any:
    operator = register(f"{name}({ARGUMENTS}) -> Tensor[]", _run, _empty, _with_autograd, *tags)
    torch.library.register_vmap(operator, _under_vmap, lib=LIBRARY)
    return operator


CAPTURABLE, UNCAPTURED = _define("derivative"), _define("derivative_uncaptured", torch.Tag.cudagraph_unsafe)
