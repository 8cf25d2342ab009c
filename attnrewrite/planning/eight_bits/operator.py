"""The operator of a site that may run in 8 bits. Its route names the kernel for half precision.

Like the ordinary operator, it exists a second time for kernels that a CUDA graph cannot hold.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...kernels import TRITON
from ...runtime.calls import Inputs, parse_route
from ...runtime.library import Function, define
from ...runtime.operators import INPUTS
from .judging import judge_of

NO_GRADIENT = "attnrewrite prepared this attention for inference in 8 bits, and it has no gradient"


def _run(route: str, site: str, *arguments: Any) -> list[Tensor]:
    return judge_of(route, site)(Inputs(*arguments))


def _empty_results(route: str, site: str, *arguments: Any) -> list[Tensor]:
    return TRITON.allocate(parse_route(route), Inputs(*arguments)).as_list()


def _refuse_gradients(*arguments: Any) -> None:
    raise NotImplementedError(NO_GRADIENT)


def _define(name: str, *tags: torch.Tag) -> Function:
    schema = f"{name}({INPUTS.replace('str route', 'str route, str site')}) -> Tensor[]"
    return define(schema, _run, _empty_results, _refuse_gradients, *tags)


CAPTURABLE = _define("attention_in_eight_bits")
UNCAPTURED = _define("attention_in_eight_bits_uncaptured", torch.Tag.cudagraph_unsafe)
