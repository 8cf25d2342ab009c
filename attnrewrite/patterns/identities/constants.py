"""Tensors that follow from literals and shapes alone, and their values."""

from __future__ import annotations

import math
import re
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from ...capture import Program, calls
from ...capture.calls import example
from ...compat.dispatch import TorchDispatchMode, in_this_thread
from ...compat.symbols import hint, is_static
from ..mismatch import Mismatch

MAX_VISITS = 256
MAX_ELEMENTS = 2**28
BLANK = re.compile(r"(?:new_)?(zeros|ones|empty|full)(?:_like)?")
BLANK_VALUES = {"zeros": 0, "ones": 1, "empty": math.nan}


def is_torch_call(node: fx.Node) -> bool:
    return node.op.startswith("call") and (calls.is_aten(node) or calls.is_traceable(node)) and "out" not in node.kwargs


def blank_value(node: fx.Node) -> float | None:
    """What a factory such as `new_zeros` fills its result with. NaN stands for memory that nobody has written."""
    name = calls.name_of(node)
    if not (is_torch_call(node) and (kind := BLANK.fullmatch(name))):
        return None
    place = 2 if name == "new_full" else 1
    value = BLANK_VALUES.get(kind[1], node.kwargs.get("fill_value", (*node.args, None, None, None)[place]))
    return value if isinstance(value, int | float) else None


class Constants:
    """`node in constants` tells whether no input of the graph reaches it."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._known: dict[fx.Node, bool] = {}
        self.value = cache(self._value)

    def __contains__(self, node: fx.Node) -> bool:
        if node not in self._known:
            self._known[node] = False
            if is_torch_call(node) and _is_small(example(node)) and len(self._known) < MAX_VISITS:
                inputs = calls.data_inputs(node) if blank_value(node) is None else []
                self._known[node] = all(x in self for x in inputs) and not self.program.writers(node)
        return self._known[node]

    def _value(self, node: fx.Node) -> Any:
        """On the CPU. Call it where no mode is active. Raises `Mismatch` unless each call would give the same."""
        fake = example(node)
        if (fill := blank_value(node)) is not None and not math.isnan(fill):
            return torch.full((), fill, dtype=fake.dtype).expand(fake.shape)
        read = calls.data_inputs(node)
        inputs = {x: self.value(x) if x in read else _shaped_like(example(x)) for x in node.all_input_nodes}
        try:
            with in_this_thread(_Repeatable(node)):
                value = calls.run(node, inputs, lambda x: torch.device("cpu") if isinstance(x, torch.device) else x)
        except (RuntimeError, AssertionError) as error:  # as for a device that is named, and absent
            raise Mismatch(node, f"cannot be computed ahead ({error})") from error
        if value.dtype != fake.dtype:
            raise Mismatch(node, "has a dtype that autocast chose")
        return value.cpu()


class _Repeatable(TorchDispatchMode):
    def __init__(self, node: fx.Node) -> None:
        super().__init__()
        self.node = node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags or "empty" in func.name():
            raise Mismatch(self.node, "is random or uninitialised")
        return func(*args, **(kwargs or {}))


def _is_small(x: object) -> bool:
    return isinstance(x, Tensor) and all(map(is_static, x.shape)) and x.numel() <= MAX_ELEMENTS


def _shaped_like(x: Tensor) -> Tensor:
    return torch.zeros((), dtype=x.dtype).expand([hint(n) for n in x.shape])
