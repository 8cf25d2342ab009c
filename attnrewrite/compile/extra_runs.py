"""Lets `verify` and `measure` run a graph once more, so that the program around it notices nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..capture import dtensors
from ..compat.autograd import without_saved_tensor_hooks
from ..compat.dispatch import setting_modes_aside
from ..compat.tensors import was_written


def copying_inputs(graph: fx.GraphModule) -> Callable[[Sequence[Any]], list[Any]]:
    """Gives arguments on which the graph can run once more without a trace."""
    examples = [dtensors.own_example(x) for x in graph.graph.find_nodes(op="placeholder")]
    constant = [isinstance(x, torch.nn.Parameter) and not was_written(x) for x in examples]
    return lambda args: [
        x if same or not isinstance(x, Tensor) else x.clone() for x, same in zip(args, constant, strict=True)
    ]


@contextlib.contextmanager
def unnoticed(args: Sequence[Any]) -> Iterator[None]:
    """Keeps the random state and the grad mode. A checkpoint around the graph sees no saved tensor and no operator."""
    with (
        torch.random.fork_rng({x.device.index for x in args if isinstance(x, Tensor) and x.is_cuda}),
        torch.set_grad_enabled(torch.is_grad_enabled()),
        without_saved_tensor_hooks(),
        setting_modes_aside(),
    ):
        yield
