"""A draft whose sizes are those of a trace, so that its one plan serves all calls, and can itself be traced."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ....compat import user_kernels
from ....compat.symbols import always, hint, is_static
from ....runtime.numbers import Size
from ....runtime.plans import Buffer, LaunchPlan
from ..launch import KernelDraft, Launch, bound
from .flat import Flat, flattened

OPTIONS = "num_warps", "num_stages"  # those that Inductor passes on


class CarriedDraft(KernelDraft):
    """Its plan is for these very arguments. Nothing touches them until that is called."""

    is_traced = True

    def __init__(self, arguments: Sequence[Any], device: torch.device, check: Callable[[Any], object]) -> None:
        self._given: dict[str, Tensor] = {}
        self._actions: list[Callable[[dict[str, Tensor]], object]] = []
        super().__init__(arguments, device, False, False, check)

    def _take(self, name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._take(self.source.new_name("a"), x) for x in value]
        if not isinstance(value, Tensor):
            return _plain(value)
        self._given[name] = value
        shape, strides = tuple(map(_plain, value.shape)), tuple(map(_plain, value.stride()))
        return Buffer(self, name, shape, strides, value.dtype, None)

    def is_within(self, size: Size, limit: int) -> bool:
        if is_static(size):
            return bool(size <= limit)
        if not always(fits := size <= limit):
            message = f"attnrewrite's Triton kernel takes sizes of up to {limit:,}"
            self._actions.append(lambda tensors: user_kernels.assert_when_it_runs(fits, message))
        return True

    def depends_on(self, setting: Callable[[], bool]) -> bool:
        return setting()

    def new_scratch(self, shape: Sequence[Size], dtype: torch.dtype) -> Buffer:
        """Spare elements keep torch from asking whether a vector has only one."""
        return self.new_empty([shape[0] + 2] if len(shape) == 1 else shape, dtype)

    def run(self, function: Callable[..., object], *arguments: Any) -> None:
        self._actions.append(lambda tensors: function(*_resolved(arguments, tensors)))

    def launch(
        self,
        module: ModuleType,
        name: str,
        programs: Size,
        given: Mapping[str, Any],
        early: bool = False,
        **options: Any,
    ) -> Launch:
        function, arguments, loose = bound(module, name, given)
        flat = flattened(function, arguments, loose)
        options = {name: options[name] for name in OPTIONS if name in options}
        launch = Launch(
            flat.kernel, programs, arguments, {n: _example(x) for n, x in flat.arguments.items()}, options, False
        )
        if not always(programs == 0):
            self._steps.append(launch)
            self._actions.append(partial(self._start, flat, programs, options))
        return launch

    def _start(self, flat: Flat, programs: Size, options: Mapping[str, int], tensors: dict[str, Tensor]) -> None:
        """A kernel only reads a view, as that is a broadcast copy of an input."""
        written = [name for name, x in flat.arguments.items() if any(x is y for y in self._allocated)]
        arguments = {name: _resolved(x, tensors) for name, x in flat.arguments.items()}
        user_kernels.launch(flat.kernel, programs, arguments, written, options)

    def plan(self, results: Sequence[Buffer]) -> LaunchPlan:
        """The kernels are built here too, but only to see whether they fit the GPU."""
        self._build_or_raise()

        def call() -> list[Tensor]:
            like = next(iter(self._given.values()))
            new = {x.name: like.new_empty_strided(x.shape, x.strides, dtype=x.dtype) for x in self._allocated}
            tensors = self._given | new
            for action in self._actions:
                action(tensors)
            return _resolved(results, tensors)

        return call


def _plain(size: Any) -> Any:
    return int(size) if isinstance(size, torch.SymInt) and is_static(size) else size


def _resolved(x: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(x, list | tuple):
        return [_resolved(item, tensors) for item in x]
    if not isinstance(x, Buffer):
        return x
    return tensors[x.base.name].as_strided(x.shape, x.strides) if x.base else tensors[x.name]


def _example(x: Any) -> Any:
    """What Inductor will tell Triton of it."""
    if isinstance(x, Buffer):
        return x.dtype
    return hint(x) if is_static(x) else 2**32 + 3 * (not always(x % 16 == 0))
