"""How far a kernel may be from the plain formula, and what follows if it is further.

The contract allows twice eager's own error, and a floor for rounding. That holds for the typical error of a whole
tensor, and a sample is small, so both parts are wider here. A miscompiled kernel is off by far more.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

OWN_ERRORS = 3
FLOORS = {torch.float32: 4e-3, torch.float16: 4e-3, torch.bfloat16: 1e-2}
UNDERFLOW = {torch.float32: 1e-30, torch.float16: 2**-24, torch.bfloat16: 1e-30}


class WrongResult(RuntimeError):
    """A kernel differs from the plain formula."""


class Comparison(NamedTuple):
    """Of a part of one result. All numbers are norms."""

    name: str
    error: float
    allowed: float
    size: float
    signal: float  # what a kernel that is blind to its inputs would be off by

    @property
    def tells(self) -> bool:
        return self.error <= self.allowed < self.signal / 2


def norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.double()))


def largest(x: Tensor) -> float:
    """In magnitude, or NaN. It makes no copy."""
    return float(torch.stack([x.amin(), x.amax()]).abs().amax()) if x.numel() else 0.0


def compare(name: str, got: Tensor, exact: Tensor, rough: Tensor, terms: float, floor: float) -> Comparison:
    """`rough` has eager's rounding. `terms` is the size of the result if none of its terms had cancelled."""
    size, underflow = norm(exact), UNDERFLOW[got.dtype] * math.sqrt(got.numel())
    allowed = OWN_ERRORS * norm(rough - exact) + floor * (size + terms) + underflow
    return Comparison(name, norm(got - exact), allowed, size, size)


def joined(parts: Sequence[Comparison]) -> Comparison:
    """The parts of one result as a whole."""
    return Comparison(parts[0].name, *(math.hypot(*(x[n] for x in parts)) for n in range(1, 5)))  # type: ignore[arg-type]


def judge(comparisons: Sequence[Comparison], needed: Sequence[str], may_overflow: Callable[[], bool]) -> bool:
    """Whether each `needed` result has shown itself right. `may_overflow` excuses one that is not finite."""
    failed = [x for x in comparisons if math.isfinite(x.allowed) and not x.error <= x.allowed]
    if finite := [x for x in failed if math.isfinite(x.error)]:
        name, error, allowed, size, _ = finite[0]
        raise WrongResult(
            f"its {name} differs from the plain formula by {error:.3g} in a sample of norm {size:.3g}, "
            f"where {allowed:.3g} is allowed"
        )
    if failed and not may_overflow():
        raise WrongResult(f"its {failed[0].name} is not finite, though the plain formula's is")
    return not failed and {x.name for x in comparisons if x.tells}.issuperset(needed)
