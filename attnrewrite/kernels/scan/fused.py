"""The causal scan as one operator, whose gradients are three more scans. For own row `i` at place `p = i + shift`:

    out[i] = scale * sum(exp(rate * (level[p] - level[j])) * (q[i] . k[j]) * v[j] for j <= p)

A reverse scan sums over `j >= p`, with the two levels swapped. A strict one leaves out `j == p`.
"""

from __future__ import annotations

import importlib.util
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ...compat.symbols import hint
from ...runtime import faults
from ...runtime.calls import allocate_output
from ...runtime.library import Function, define
from ...runtime.provider import Target, learned_slots
from ...spec import Operands
from ...spec.algebra import ONE
from ...spec.expr import find
from ..triton import scan as on_triton
from . import chunks
from .chunks import MAX_EXPONENT, Decay
from .first_run import check_scan
from .form import LinearForm
from .steps import shifted

MAX_DIM, MAX_DIM_ON_OTHERS = 256, 128  # on Hopper, and on GPUs where wider ones would spill
# The dtypes and head sizes for which the kernel cannot be built, or is wrong
_failed: set[tuple[torch.dtype, int, int]] = set()


def runs_on(device: torch.device) -> bool:
    """It needs TF32, which most of AMD's GPUs lack."""
    capability = torch.cuda.is_available() and Target.of(device).capability
    return bool(capability and capability >= (8, 0) and importlib.util.find_spec("triton"))


def takes(form: LinearForm, operands: Operands) -> bool:
    """A decay's gradient would be the difference of two rounded scans, whose errors add up along the sequence."""
    q, _, v = operands[:3]
    if not form.shift or q.itemsize != 2 or not runs_on(q.device):
        return False
    spills = q.is_cuda and torch.cuda.is_available() and not Target.of(q.device).is_hopper
    if max(hint(x.size(3)) for x in (q, v)) > (MAX_DIM_ON_OTHERS if spills else MAX_DIM):
        return False
    if q.dtype == torch.float16 and (form.query.factor is not ONE or form.key.factor is not ONE):
        return False  # what goes into the scan or comes out may be beyond its range
    numbers = form.scale, *((form.decay.rate, form.decay.level or ONE) if form.decay else ())
    return {x.value for x in find("load", *numbers)}.isdisjoint(learned_slots(operands))


def scan(
    q: Tensor, k: Tensor, v: Tensor, scale: Tensor, shift: Any, strict: bool, decay: Decay | None, heads_last: bool
) -> Tensor:
    """As `chunks.scan`, but the output has the dtype of the values."""

    def for_each_head(x: Tensor) -> Tensor:
        return x.detach()[..., 0, 0, 0].float().expand(q.shape[:2])

    rate, level = decay or (None, None)
    level = None if level is None else level.detach().float().expand(*k.shape[:3]).contiguous()
    numbers = for_each_head(scale), None if rate is None else for_each_head(rate), level
    return SCAN(q, k, v, *numbers, shift, strict, False, heads_last)


def _empty(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return allocate_output(q, k, v, rest[-1])


def _run(q: Tensor, k: Tensor, v: Tensor, scale: Tensor, rate: Any, level: Any, *rest: Any) -> Tensor:
    (shift, strict, reverse, _), out = rest, _empty(q, k, v, *rest)
    if (kind := (q.dtype, q.size(3), v.size(3))) in _failed:
        return out.copy_(_in_steps(q, k, v, scale, rate, level, shift, strict, reverse))
    try:
        on_triton.plans(strict, reverse, MAX_EXPONENT, CHECKS[strict, reverse])(
            [q, k, v], out, scale, rate, level, shift
        )
    except Exception as error:
        if faults.is_out_of_memory(error):
            raise
        out.copy_(_in_steps(q, k, v, scale, rate, level, shift, strict, reverse))  # raises if the inputs are at fault
        faults.warn("the Triton kernel of `scan`", "PyTorch's code", faults.cause_of(error))
        _failed.add(kind)
    return out


def _in_steps(
    q: Tensor, k: Tensor, v: Tensor, scale: Tensor, rate: Any, level: Any, shift: int, strict: bool, reverse: bool
) -> Tensor:
    if reverse and level is not None:  # there may be fewer keys than levels
        k, v, level = shifted(k, 0, level.size(2)), shifted(v, 0, level.size(2)), -level.flip(2)
    if reverse:
        q, k, v, shift = q.flip(2), k.flip(2), v.flip(2), k.size(2) - q.size(2) - shift
    decay = None if rate is None else Decay(rate[..., None, None, None], level)
    out = chunks.scan(q.float(), k.float(), v.float(), scale[..., None, None, None], shift, strict, decay)
    return out.flip(2) if reverse else out


def _check(strict: bool, reverse: bool, plan: Any, arguments: Any, results: Any) -> bool:
    return check_scan(partial(_in_steps, strict=strict, reverse=reverse), arguments)


CHECKS = {flags: partial(_check, *flags) for flags in product((False, True), repeat=2)}


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Function, *arguments: Any) -> Tensor:
        ctx.save_for_backward(*arguments[:6])
        ctx.settings = arguments[6:]
        return run(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, *numbers), (shift, strict, reverse, heads_last) = ctx.saved_tensors, ctx.settings
        transposed = -shift, strict, not reverse, heads_last
        scans = (
            (grad, v, k, *numbers, *ctx.settings),
            *((*x, *numbers, *transposed) for x in ((v, grad, q), (k, q, grad))),
        )
        grads = [SCAN(*x) if needed else None for x, needed in zip(scans, ctx.needs_input_grad[1:], strict=False)]
        return None, *grads, *[None] * (len(numbers) + len(ctx.settings))


ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor scale, Tensor? rate, Tensor? level, SymInt shift, bool strict"
SCAN = define(f"scan({ARGUMENTS}, bool reverse, bool heads_last) -> Tensor", _run, _empty, _Scan.apply)
