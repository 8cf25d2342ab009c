"""Keeps a spec's tensors and sizes in step with its formulas."""

from __future__ import annotations

from ....spec import AttentionSpec, Operands
from ....spec.algebra import compact
from ....spec.expr import Expr


def with_score(spec: AttentionSpec, score: Expr, operands: Operands) -> tuple[AttentionSpec, Operands]:
    """Drops the tensors and sizes that no formula uses any more."""
    formulas, tensors, sizes = compact(score, *spec.all_formulas[1:])
    used = [operands.tensors[n] for n in tensors], [operands.sizes[n] for n in sizes]
    return spec.with_formulas(*formulas), Operands(*operands[:4], *used)
