"""Launch plans: all that the host does for one call of a kernel, as one Python function without branches or loops.

A provider describes a call once, on a `Draft`: what to allocate, and what to launch with which arguments. It sees
`Buffer`s for tensors and `Number`s for lengths and strides. The plan then serves every call for which the provider
would have decided the same, and returns None for any other. `ATTNREWRITE_LOG=debug` prints its source.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from ..compat import cuda
from ..compat.symbols import always
from .numbers import Number, PlanSource, Size, simplest

log = logging.getLogger("attnrewrite")
MAX_PLANS = 256
SCRATCH_ALIGNMENT = 512  # bytes, as PyTorch's allocator gives
LaunchPlan = Callable[..., Any]


class LaunchPlans:
    """The plans of one operator and route. `bind(arguments, exact)` makes a new one for a call that none serves.

    Most routes meet one shape only. So the first plan is `exact`: it has all numbers built in, and computes nothing.
    """

    def __init__(self, bind: Callable[[Sequence[Any], bool], LaunchPlan] | None = None) -> None:
        self._bind, self.plans = bind, list[LaunchPlan]()

    def __call__(self, *arguments: Any) -> Any:
        """Without `bind`, a call that none serves gives None."""
        plans = self.plans
        for plan in plans:
            if (results := plan(*arguments)) is not None:
                if plan is not plans[0]:
                    self.add(plan)
                return results
        if self._bind is None:
            return None
        if (results := (plan := self._bind(arguments, not plans))(*arguments)) is None:
            raise AssertionError("a launch plan refuses the call that it was made for")
        self.add(plan)
        return results

    def add(self, plan: LaunchPlan) -> None:
        """Puts it first, in a new list, as other threads may be going through the old one."""
        self.plans = [plan, *(x for x in self.plans if x is not plan)][:MAX_PLANS]


@dataclass(eq=False)
class Buffer:
    """A tensor in a draft. It has a few methods of `Tensor`, so that one piece of code can serve both."""

    draft: Draft
    name: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    first_address: int | None  # in the call at hand; None if the plan allocates it
    base: Buffer | None = None  # of a view, which starts at the same address
    start: str = ""  # for scratch memory, the source of its address

    def __repr__(self) -> str:
        return self.name

    @property
    def device(self) -> torch.device:
        return self.draft.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def size(self, dim: int) -> Size:
        return simplest(self.shape[dim])

    @property
    def example(self) -> Tensor:
        """The tensor of the call at hand. Only for one that the plan does not allocate, and while the draft is open."""
        tensor = self.draft.examples[str(self.base or self)]
        return tensor.as_strided(*examples_of([self.shape, self.strides])) if self.base else tensor

    @property
    def address(self) -> Size:
        """A number, or for a tensor that the plan allocates, the source that gives it."""
        source = self.start or f"{self.base or self}.data_ptr()"
        return source if self.first_address is None else self.draft.source.number(source, self.first_address)

    @property
    def starts_aligned(self) -> bool:
        """To 16 bytes."""
        return self.first_address is None or self.address % 16 == 0

    def _view(self, shape: Sequence[Size], strides: Sequence[Size]) -> Buffer:
        """The plan makes the view only if it returns it, or hands it to PyTorch code."""
        base, layout = self.base or self, (tuple(shape), tuple(strides))
        return Buffer(self.draft, f"{base}.as_strided{layout}", *layout, self.dtype, self.first_address, base)

    def transpose(self, first: int, second: int) -> Buffer:
        order = [{first: second, second: first}.get(dim, dim) for dim in range(self.ndim)]
        return self._view([self.shape[dim] for dim in order], [self.strides[dim] for dim in order])

    def unsqueeze(self, dim: Literal[0]) -> Buffer:
        return self._view([1, *self.shape], [self.shape[0] * self.strides[0], *self.strides])

    def expand(self, *shape: Size) -> Buffer:
        return self._view(
            shape, [step if always(n == m) else 0 for n, m, step in zip(shape, self.shape, self.strides, strict=True)]
        )

    def squeeze(self, dim: Literal[0]) -> Buffer:
        return self._view(self.shape[1:], self.strides[1:])

    def contiguous(self) -> Buffer:
        """The copy of a tensor that the plan allocates is made on return, so no kernel may read it."""
        dense = _dense_strides(self.shape)
        axes = zip(self.shape, self.strides, dense, strict=True)
        if all(always(stride == step) or always(n <= 1) for n, stride, step in axes):
            return self
        if self.first_address is None:
            return replace(self, name=f"{self}.contiguous()", base=None)
        return self.draft.apply(Tensor.contiguous, self)

    def new_empty(self, shape: Sequence[Size], dtype: torch.dtype | None = None) -> Buffer:
        return self.draft.new_empty(shape, dtype or self.dtype)

    def empty_like(self) -> Buffer:
        """With the strides that `torch.empty_like` gives, which only PyTorch can tell for any shape."""
        if not self.draft.exact:
            return self.draft.apply(torch.empty_like, self)
        return self.new_empty_strided(self.shape, torch.empty_like(self.example, device="meta").stride())

    def new_empty_strided(self, shape: Sequence[Size], strides: Sequence[Size]) -> Buffer:
        return self.draft.allocate(shape, strides, self.dtype)


class Draft:
    """A plan that is being written. It checks its conditions, then allocates, and then takes its steps."""

    is_traced = False  # if so, its plan goes into a graph, and can neither read data on the host nor keep a result

    def __init__(self, arguments: Sequence[Any], device: torch.device, exact: bool = False) -> None:
        self.source, self.device, self.exact = PlanSource(), device, exact
        self.has_data = True  # if not, its arguments are meta tensors, and it serves only to build the kernels
        self._scratch: Buffer | None = None
        self.examples: dict[str, Tensor] = {}
        self._allocated: list[Buffer] = []
        self._parameters = [self.source.new_name("a") for _ in arguments]
        self.arguments = list(map(self._take, self._parameters, arguments))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """A draft and its buffers refer to each other, and would hold the call's tensors until a garbage collection."""
        self.examples.clear()

    def _take(self, name: str, value: Any) -> Any:
        """Reads an argument, or the result of `apply`: a tensor, an int, None, or a list of those."""
        source = self.source
        if value is None:
            source.require(f"{name} is None")
            return None
        if isinstance(value, int):
            return int(Number(source, name, value)) if self.exact else Number(source, name, value)
        if not isinstance(value, Tensor):
            source.require(f"len({name}) == {len(value)}")
            names = [source.new_name("a") for _ in value]
            source.lines.append(f"{names_of(names)} = {name}")
            return list(map(self._take, names, value))
        self.has_data &= not value.is_meta
        if value.device != self.device and not value.is_meta:
            raise ValueError(f"the tensors of one attention are on {self.device} and on {value.device}")
        dtype, device = source.name_of(value.dtype), source.name_of(value.device)
        source.require(f"{name} is not None and {name}.dtype is {dtype} and {name}.device == {device}")
        shape: tuple[Size, ...] = tuple(value.shape)
        strides: tuple[Size, ...] = value.stride()
        if self.exact:
            source.lines.append(f"try: same = {name}.shape == {shape} and {name}.stride() == {strides}")
        else:
            shape, strides = (tuple(Number(source, source.new_name("n"), n) for n in x) for x in (shape, strides))
            source.lines.append(f"try: {names_of(shape)}, {names_of(strides)} = {name}.shape, {name}.stride()")
        source.lines.append("except (ValueError, RuntimeError): return None")  # another rank, or no strides
        source.lines += ["if not same: return None"] * self.exact
        self.examples[name] = value
        return Buffer(self, name, shape, strides, value.dtype, value.data_ptr())

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls PyTorch code on the inputs, ahead of all launches. It may run for a call that the plan then refuses."""
        name = self.source.new_name("a")
        self.source.lines.append(f"{name} = {self.call_of(function, *arguments)}")
        return self._take(name, function(*map(examples_of, arguments)))

    def is_within(self, size: Size, limit: int) -> bool:
        """For a limit of a kernel, beyond which a call must fail."""
        return bool(size <= limit)

    def depends_on(self, setting: Callable[[], bool]) -> bool:
        """Reads a global setting, which the plan then checks in each call."""
        self.source.require(f"{self.call_of(setting)} is {(value := setting())}")
        return value

    def call_of(self, function: Callable[..., Any], *arguments: Any) -> str:
        """The source of a call. Buffers, numbers, None and lists of those print as their source."""
        return f"{self.source.name_of(function)}({', '.join(map(repr, arguments))})"

    def new_empty(self, shape: Sequence[Size], dtype: torch.dtype) -> Buffer:
        return self.allocate(shape, _dense_strides(shape), dtype)

    def new_scratch(self, shape: Sequence[Size], dtype: torch.dtype) -> Buffer:
        """For a tensor that the plan does not return. All of those share one allocation."""
        whole = self._scratch = self._scratch or Buffer(self, self.source.new_name("t"), (0,), (1,), torch.uint8, None)
        offset, size = whole.shape[0], math.prod(shape) * dtype.itemsize
        whole.shape = (offset + (size + (SCRATCH_ALIGNMENT - 1)) // SCRATCH_ALIGNMENT * SCRATCH_ALIGNMENT,)
        view = f"{whole}[{offset}:][:{size}].view({self.source.name_of(dtype)}).view({tuple(shape)})"
        return Buffer(self, view, tuple(shape), _dense_strides(shape), dtype, None, start=f"{whole}_address + {offset}")

    def allocate(self, shape: Sequence[Size], strides: Sequence[Size], dtype: torch.dtype) -> Buffer:
        self._allocated.append(Buffer(self, self.source.new_name("t"), tuple(shape), tuple(strides), dtype, None))
        return self._allocated[-1]

    def finish(self, steps: Sequence[str], results: Sequence[Buffer]) -> LaunchPlan:
        source, parameters = self.source, ", ".join(self._parameters)
        allocate, scratch = source.name_of(cuda.allocator(self.device)), [self._scratch] if self._scratch else []
        allocations = [
            f"{x} = {allocate}({x.shape}, {x.strides}, {source.name_of(x.dtype)})" for x in self._allocated + scratch
        ]
        allocations += [f"{x}_address = {x}.data_ptr()" for x in scratch]
        lines = [*source.lines, *allocations, *steps, f"return {list(results)}"]
        if self.device.type == "cuda":
            elsewhere = f"return {source.name_of(_on_gpu)}({self.device.index}, plan, {parameters})"
            lines.insert(0, f"if {source.name_of(cuda.current_gpu)}() != {self.device.index}: {elsewhere}")
        text = "\n    ".join([f"def plan({parameters}):", *lines])
        log.debug("a new launch plan:\n%s", text)
        exec(compile(text, "<attnrewrite launch plan>", "exec"), source.objects)
        return source.objects["plan"]


def _dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(math.prod(shape[:dim:-1]) for dim in range(len(shape)))


def names_of(items: Sequence[Any]) -> str:
    """As the target of an assignment."""
    return f"[{', '.join(map(str, items))}]"


def examples_of(x: Any) -> Any:
    """What a buffer, a number or a list of those is in the call at hand."""
    if isinstance(x, list | tuple):
        return list(map(examples_of, x))
    return x.example if isinstance(x, Buffer | Number) else x


def _on_gpu(gpu: int, plan: LaunchPlan, *arguments: Any) -> Any:
    with torch.cuda.device(gpu):
        return plan(*arguments)
