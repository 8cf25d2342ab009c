"""Numbers that change between direct calls. The first value is built into the kernel, and all others share a second."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import in_func_transform
from ..compat.fakes import PLAIN_TENSORS, has_no_data
from ..planning import dispatch
from ..spec import AttentionSpec, Operands
from ..spec import algebra as al
from ..spec.expr import SCORE, Expr, const, load, size, walk
from ..spec.linear import MAX_EXTENT

BUILT_FOR_A_SCALE = ("cpp", "triton")  # other kernels take it as an argument


class Form(Enum):
    """How a number reaches a kernel. Sizes keep a mask's band, and only positive numbers may be divisors."""

    CONSTANT = auto()
    POSITIVE_SIZE = auto()
    SIGNED_SIZE = auto()
    POSITIVE_INT32 = auto()
    POSITIVE_DATA = auto()
    SIGNED_DATA = auto()
    FLOAT_DATA = auto()


def form_for(low: float, high: float) -> Form:
    """The form that takes all numbers between two of one type."""
    if isinstance(low, float | torch.SymFloat):
        return Form.FLOAT_DATA
    if low > 0:
        return Form.POSITIVE_SIZE if high <= MAX_EXTENT else Form.POSITIVE_INT32 if high < 2**31 else Form.POSITIVE_DATA
    return Form.SIGNED_SIZE if low >= -MAX_EXTENT and high <= MAX_EXTENT else Form.SIGNED_DATA


def leaf(form: Form, size_slot: int, tensor_slot: int) -> Expr:
    if form in (Form.POSITIVE_SIZE, Form.SIGNED_SIZE):
        return size(size_slot, signed=form is Form.SIGNED_SIZE)
    element = load(tensor_slot, "float" if form is Form.FLOAT_DATA else "int", ())
    if form is Form.POSITIVE_INT32:
        return al.clamp(element, const(1), const(2**31 - 1))
    return al.clamp(element, min=const(1)) if form is Form.POSITIVE_DATA else element


def passed(number: Any, form: Form, tensors: list[Tensor], sizes: list[int], device: torch.device) -> Expr:
    """The formula for a number, which joins the tensors or the sizes unless it is constant."""
    if form is Form.CONSTANT:
        return const(float(number) if isinstance(number, float | torch.SymFloat) else int(number))
    formula = leaf(form, len(sizes), len(tensors))
    if form in (Form.POSITIVE_SIZE, Form.SIGNED_SIZE):
        sizes.append(number)
    elif form is Form.FLOAT_DATA:
        tensors.append(torch.full((), ctypes.c_float(number).value, dtype=torch.float32, device=device))
    else:
        tensors.append(torch.full((), number, dtype=torch.int64, device=device))
    return formula


class _History:
    """The values that the numbers of one place have had."""

    def __init__(self) -> None:
        self.first: Sequence[float] | None = None
        self.ranges: dict[int, tuple[float, float]] = {}  # of those that have changed


@lru_cache(maxsize=1024)
def _history(place: Hashable) -> _History:
    return _History()


def are_first(place: Hashable, numbers: Sequence[float]) -> bool:
    history = _history(place)
    if history.first is None:
        history.first = numbers
    return history.first == numbers


def forms_of(place: Hashable, numbers: Sequence[float]) -> list[Form]:
    """A number only ever moves on to a more general form, so few kernels serve any run of values."""
    place = place, *map(type, numbers)
    if are_first(place, numbers):
        return [Form.CONSTANT] * len(numbers)
    history, forms = _history(place), []
    for n, (number, first) in enumerate(zip(numbers, history.first or numbers, strict=True)):
        if number != first or n in history.ranges:
            low, high = history.ranges.get(n, (first, first))
            history.ranges[n] = low, high = min(low, number), max(high, number)
            forms.append(form_for(low, high))
        else:
            forms.append(Form.CONSTANT)
    return forms


@lru_cache(maxsize=1024)
def _with_a_loaded_scale(spec: AttentionSpec, slot: int) -> tuple[AttentionSpec, float]:
    """Also the scale that the spec has."""
    products = (x for x in walk(spec.score) if x.op == "mul" and x.args[0] is SCORE and x.args[1].is_const)
    scaled = next(products, SCORE)
    score = al.substitute(spec.score, {scaled: al.mul(SCORE, leaf(Form.FLOAT_DATA, 0, slot))})
    return replace(spec, score=score), 1.0 if scaled is SCORE else scaled.args[1].value


def attend(
    spec: AttentionSpec,
    operands: Operands,
    heads_last: bool,
    with_lse: bool = False,
    exclude: dispatch.Names = (),
    precision: str | None = None,
) -> list[Tensor]:
    """`dispatch.attend`, without a new kernel for each scale."""
    spec, operands = with_its_scale(spec, operands, with_lse, exclude)
    return dispatch.attend(spec, operands, heads_last, with_lse, exclude, precision=precision)


def with_its_scale(
    spec: AttentionSpec, operands: Operands, with_lse: bool = False, exclude: dispatch.Names = ()
) -> tuple[AttentionSpec, Operands]:
    """The same, unless the scale is new and has to reach the kernel as data."""
    if type(operands.q) in PLAIN_TENSORS and not (in_func_transform() and has_no_data(operands.q)):
        general, scale = _with_a_loaded_scale(spec, len(operands.tensors))
        is_new = not are_first((general.formulas, operands.q.size(3)), (scale,))
        if is_new and dispatch.choose(spec, operands, with_lse, exclude)[0].name in BUILT_FOR_A_SCALE:
            spec, operands = general, operands._replace(tensors=list(operands.tensors))
            passed(scale, Form.FLOAT_DATA, operands.tensors, [], operands.q.device)
    return spec, operands
