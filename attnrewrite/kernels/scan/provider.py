"""Says where a scan is right, and where it saves work."""

from __future__ import annotations

from torch import Tensor

from ...compat.symbols import guard, hint, is_static
from ...compat.unbacked import will_depend_on_data
from ...runtime.provider import (
    Offer,
    Provider,
    Rank,
    Refusal,
    Target,
    has_backward,
    too_long,
    typical_length,
)
from ...spec import AttentionSpec, Operands
from ...spec.evaluate import evaluate_size
from ..common.processor import too_tiny
from . import fused
from .chunks import chunk_size
from .form import LinearForm, read_linear_form
from .operator import OPERATOR

# How many times fewer multiplications it needs than a kernel that visits each live pair
LEAST_SAVING = 2.0
LEAST_SAVING_BEFORE_AMPERE = 8.0  # in half precision, whose products are that much faster there than those in float32
LEADING_SAVING, LEADING_SAVING_IN_CHUNKS_ON_A_GPU = 3.0, 8.0  # to come before that kernel, which moves fewer bytes
LEADING_SAVING_BESIDE_TENSOR_CORES = 24.0  # which that kernel has for half precision, while the steps are in float32


class Scan(Provider):
    name = "scan"

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | Refusal:
        if isinstance(form := read_linear_form(spec), Refusal):
            return form
        if any(map(will_depend_on_data, (*operands.extents, *operands.sizes))):
            return Refusal("a size depends on data, and PyTorch cannot trace its chunks for that")
        in_steps_on_a_gpu = not (is_fused := fused.takes(form, operands)) and target.device != "cpu"
        if in_steps_on_a_gpu and form.decay and has_backward(operands) and not all(map(is_static, operands.extents)):
            return Refusal("on a GPU, Inductor can fail on the backward pass of a decay if sizes are dynamic")
        if refusal := too_long(spec, operands) or _misplaced_queries(form, operands):
            return refusal
        least = LEAST_SAVING_BEFORE_AMPERE if target.is_before_ampere and operands.q.itemsize == 2 else LEAST_SAVING
        if (saving := _saving(form, operands)) < least:
            return Offer(Rank.NO_GAIN, "there are too few tokens for heads of this size")
        leading = LEADING_SAVING_IN_CHUNKS_ON_A_GPU if form.shift and target.device != "cpu" else LEADING_SAVING
        leading = LEADING_SAVING_BESIDE_TENSOR_CORES if in_steps_on_a_gpu and operands.q.itemsize == 2 else leading
        rank = (
            Rank.TAILORED
            if (is_fused and (target.is_hopper or target.device == "cpu")) or saving >= leading
            else Rank.GENERAL
        )
        if not form.shift:
            return Offer(rank, "multiplies the keys and values first, in time linear in the length")
        if target.device == "cpu" and (tiny := too_tiny(spec, operands)):
            return tiny
        return Offer(rank, "scans chunks of tokens, in time linear in the length")

    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> Tensor:
        return OPERATOR(*operands[:3], operands.tensors, operands.sizes, spec.text, heads_last)

    def keeps_output(self, spec: AttentionSpec, operands: Operands) -> bool:
        return False


def _misplaced_queries(form: LinearForm, operands: Operands) -> Refusal | None:
    if not form.shift:
        return None
    _, _, queries, keys = operands.extents
    shift = evaluate_size(form.shift, operands.sizes)
    if hint(shift) > hint(keys) or not guard(queries + shift > 0):
        return Refusal("its causal mask may hide all keys, or none")
    if form.decay and form.decay.level and not guard(queries <= keys):
        return Refusal("it reads the sums of a decay at the keys, and there may be more queries")
    return None


def _saving(form: LinearForm, operands: Operands) -> float:
    queries, keys = map(typical_length, operands.extents[2:])
    dim, value_dim = hint(operands.q.size(3)), hint(operands.v.size(3))
    if not form.shift:
        return queries * keys * (dim + value_dim) / ((queries + keys) * dim * value_dim)
    for_a_token = chunk_size(dim, value_dim) * (dim + value_dim) + 2 * dim * value_dim
    return queries * (keys - min(queries, keys) / 2) * (dim + value_dim) / (keys * for_a_token)


SCAN = Scan()
