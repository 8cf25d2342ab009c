"""Restates biases and masks in forms that the kernels read fast.

That is ordinary code ahead of the kernel. So autograd carries its gradients, Inductor fuses it with what computes the
bias, and layers with the same bias share it.
"""

from __future__ import annotations

from ....spec import AttentionSpec, Operands
from .as_features import with_bias_as_features
from .diagonals import with_strips_of_diagonals
from .joined_products import with_joined_products
from .matrices import with_aligned_matrices


def restated(spec: AttentionSpec, operands: Operands) -> tuple[AttentionSpec, Operands]:
    """The same attention."""
    steps = with_joined_products, with_bias_as_features, with_aligned_matrices, with_strips_of_diagonals
    for restate in () if spec.pages else steps:
        spec, operands = restate(spec, operands)
    return spec, operands
