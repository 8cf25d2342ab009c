"""Restates biases, masks and wide heads in forms that the kernels read fast.

That is ordinary code ahead of the kernel. So autograd carries its gradients, Inductor fuses it with what computes the
bias, and layers with the same bias share it.
"""

from __future__ import annotations

from ....compat.symbols import hint
from ....spec import AttentionSpec, Operands
from ..problem import has_wide_heads
from .as_features import with_bias_as_features
from .diagonals import with_strips_of_diagonals
from .joined_products import with_joined_products
from .matrices import with_aligned_matrices


def restated(spec: AttentionSpec, operands: Operands, same_logits: bool = False) -> tuple[AttentionSpec, Operands]:
    """The same attention. Unless it must have the `same_logits`, those of a row may all be shifted."""
    if has_wide_heads(operands):  # which often come channels first. A copy in the graph serves both passes
        q, k, v = (x if hint(x.stride(3)) == 1 else x.contiguous() for x in operands[:3])
        operands = operands._replace(q=q, k=k, v=v)
    steps = with_joined_products, with_bias_as_features, with_aligned_matrices, with_strips_of_diagonals
    for restate in () if spec.pages else steps:
        if not (same_logits and restate is with_bias_as_features):
            spec, operands = restate(spec, operands)
    return spec, operands
