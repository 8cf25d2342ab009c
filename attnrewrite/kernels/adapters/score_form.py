"""Reads a spec in the terms that library kernels take: a scale, a cap, an added bias, and where scores are filled."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from torch import Tensor

from ...runtime.provider import Refusal
from ...spec import AttentionSpec, Operands, masks
from ...spec import algebra as al
from ...spec.expr import SCORE, TRUE, Expr


@dataclass(frozen=True)
class ScoreForm:
    """Where `keep` holds, the score is `cap * tanh(scale * q . k / cap) + bias`, or `scale * q . k + bias` with no cap.

    Elsewhere a constant replaces it, as in `masked_fill(~keep, -1e9)`, and `fill` is the highest such constant.
    """

    scale: float
    cap: float  # 0 for none
    bias: Expr
    keep: Expr
    fill: float

    @property
    def is_plain(self) -> bool:
        return self.bias is al.ZERO and self.fill == -math.inf


@lru_cache(maxsize=1024)
def read_score_form(spec: AttentionSpec) -> ScoreForm | None:
    """None if the score is some other function of `q . k`."""
    keep, score, fill = _strip_fills(spec.score)
    core, bias = masks.split_bias(score)
    (scale, product), cap = masks.factor(core), 0.0
    if product.op == "tanh":
        cap, (gain, product) = scale, masks.factor(product.args[0])
        scale *= gain
    return ScoreForm(scale, cap, bias, keep, fill) if product is SCORE and not keep.uses(SCORE) else None


def accepted_score_form(spec: AttentionSpec) -> ScoreForm:
    """For a spec that the provider's `assess` has accepted."""
    form = read_score_form(spec)
    assert form is not None
    return form


def read_softmax_form(
    spec: AttentionSpec, operands: Operands, capped: bool = False, with_sinks: bool = False
) -> ScoreForm | Refusal:
    """For `assess`: the form of a plain softmax attention. The flags say what more the kernel takes."""
    if not spec.softmax or (operands.sink is not None and not with_sinks) or spec.gate is not al.ONE:
        return Refusal(f"it computes a plain softmax, without {'gates' if with_sinks else 'sinks or gates'}")
    if (form := read_score_form(spec)) is None or (form.cap and not capped):
        return Refusal(f"it takes only a fixed positive scale{', a cap' * capped} and an added bias on the scores")
    return form


def _strip_fills(x: Expr) -> tuple[Expr, Expr, float]:
    """Where no fill replaces the score, the score there, and the highest fill."""
    if x.op in ("where", "maximum", "clamp_min") and masks.is_fill(x.args[-1]):
        cond, inner = x.args[:2] if x.op == "where" else (TRUE, x.args[0])
        keep, score, fill = _strip_fills(inner)
        return al.and_(cond, keep), score, max(fill, x.args[-1].value)
    core, bias = masks.split_bias(x)
    if bias is not al.ZERO and core.op == "where":
        keep, score, fill = _strip_fills(core)
        if fill <= masks.VOID:
            return keep, al.add(score, bias), fill
    return TRUE, x, -math.inf


CANNOT_TRAIN_WITH_NAN_ROWS = Refusal(
    "its backward pass does not leave out rows of NaN, as `nan_to_num` on the weights does"
)


def with_nan_zeroed(spec: AttentionSpec, out: Tensor) -> Tensor:
    """Stands for `nan_to_num` on the weights. That gives the same output, but not the same gradients."""
    return out.masked_fill(out.isnan(), 0.0) if spec.zero_nan_rows else out
