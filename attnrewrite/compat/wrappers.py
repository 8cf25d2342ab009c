"""The wrappers that `torch.func` puts around a tensor, one for each transform."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

_functorch: Any = torch._C._functorch


def is_wrapped(value: object) -> bool:
    return isinstance(value, Tensor) and _functorch.is_functorch_wrapped_tensor(value)


def _levels(x: Tensor) -> Iterator[Tensor]:
    yield x
    while is_wrapped(x):
        yield (x := _functorch.get_unwrapped(x))


@torch.compiler.allow_in_graph
def of_all_samples(x: Tensor) -> Tensor:
    """The tensor inside all wrappers, which has an axis for each `vmap` somewhere. The host can read it."""
    return list(_levels(x))[-1]


def of_the_first_sample(x: Tensor) -> Tensor:
    """A view of the tensor inside all wrappers, with the shape of `x` and no gradient."""
    *wrappers, plain = _levels(x)
    for wrapper in filter(_functorch.is_batchedtensor, reversed(wrappers)):
        plain = plain.select(_functorch.maybe_get_bdim(wrapper), 0)
    return plain.detach()


def needs_gradient_at_any_level(x: Tensor) -> bool:
    return any(level.requires_grad for level in _levels(x))


def outside_transforms() -> AbstractContextManager[Any]:
    """For work on tensors that have no wrapper, and must get none."""
    return temporarily_clear_interpreter_stack()
