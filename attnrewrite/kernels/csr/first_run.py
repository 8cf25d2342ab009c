"""What the check of a first run needs to know of the Triton kernels of `csr`; see `runtime/first_run/`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...compat.trees import tree_map_only
from ...runtime import faults
from ...runtime.bindings import MARK, kind_of
from ...runtime.calls import Inputs, Route, split_arguments
from ...runtime.first_run.sample import Piece, Site
from ...runtime.first_run.verdicts import WrongResult
from ...runtime.plans import LaunchPlan
from ...spec.pairs import Pairs
from ..triton.draws import dropout_factors

wrong_kinds: set[Any] = set()  # by `kind_of`


def site_of(route: Route, inputs: Inputs) -> Site:
    draws = partial(dropout_factors, inputs.seed, route.spec.dropout, inputs.q.size(1)) if route.spec.dropout else None
    listed = partial(_listed, Pairs(*inputs.summaries[:2])) if inputs.summaries else None
    return Site(route.spec, inputs.operands, draws, listed)


def _listed(pairs: Pairs, piece: Piece) -> Tensor:
    offsets = pairs.offsets[piece.b % pairs.offsets.size(0), piece.h % pairs.offsets.size(1)]
    offsets = offsets.narrow(0, piece.first, piece.rows + 1)
    return Pairs(offsets[None, None], pairs.columns[offsets[0] : offsets[-1]]).dense(piece.keys)[0, 0]


def or_on_the_cpu(tried: LaunchPlan, plain: LaunchPlan) -> LaunchPlan:
    """Where only the pairs hold the mask, no other provider can stand in for a wrong kernel."""

    def run(*arguments: Any) -> Any:
        if not (wrong_kinds and _is_distrusted(arguments)):
            try:
                return tried(*arguments)
            except WrongResult as error:
                inputs = Inputs(*arguments[: len(Inputs._fields)])
                wrong_kinds.update([kind_of(inputs.q, inputs.v)] if inputs.summaries else [])
                if not _is_distrusted(arguments):
                    raise
                faults.warn("the Triton kernel of `csr`", "its code for the CPU", faults.cause_of(error))
        results = plain(*tree_map_only(Tensor, Tensor.cpu, arguments))
        if len(arguments) == len(Inputs._fields):
            results[1].fill_(MARK)
        return [x.to(arguments[0].device) for x in results]

    return run


def _is_distrusted(arguments: Sequence[Any]) -> bool:
    """The CPU cannot repeat the draws of a forward pass that ran on the GPU."""
    inputs = Inputs(*arguments[: len(Inputs._fields)])
    if not inputs.summaries or kind_of(inputs.q, inputs.v) not in wrong_kinds:
        return False
    is_forward = len(arguments) == len(inputs)
    return is_forward or inputs.seed is None or bool(torch.all(split_arguments(arguments)[1].stats == MARK))
