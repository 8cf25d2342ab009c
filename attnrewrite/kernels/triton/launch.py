"""The one place where kernels are launched."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import replay
from . import audit
from .build import is_interpreted
from .device import is_hopper


class Launch:
    """One kernel, on one grid unless a call says otherwise.

    Only the first call goes through Triton's dispatch, which costs more than a short kernel runs. Later calls must
    therefore pass the same numbers, and tensors of the same dtype and alignment.
    """

    def __init__(self, kernel: Any, device: torch.device, programs: int, **options: int) -> None:
        self._kernel, self._programs, self._options = kernel, programs, options
        self._gpu = device.index if device.type == "cuda" else -1
        self._audits = is_hopper(device) and not is_interpreted()
        self._compiled: Any = None

    def __call__(self, *arguments: Any, programs: int = 0) -> None:
        grid = programs or self._programs, 1, 1
        with torch.cuda.device(self._gpu):  # Triton launches on the current GPU
            _enter_context(self._gpu)
            if self._compiled is None and self._audits:
                self._compiled = audit.checked(self._kernel.warmup(*arguments, grid=grid, **self._options))
            if self._compiled is not None:
                self._compiled[grid](*arguments)
            else:
                self._compiled = self._kernel[grid](*arguments, **self._options)
        replay.note(lambda: _Launched(self._compiled, self._gpu, grid, arguments))


def _enter_context(gpu: int) -> None:
    """A new thread has none, and encoding a descriptor needs it."""
    if gpu >= 0:
        torch.cuda.set_device(gpu)


class _Place(NamedTuple):
    """Of a tensor in a list of addresses."""

    number: int


class _Base(NamedTuple):
    address: int

    def data_ptr(self) -> int:
        return self.address


def _replace(x: Any, kind: type, change: Callable[[Any], Any], as_base: Callable[[Any], Any] = lambda x: x) -> Any:
    """Changes each instance of `kind` in an argument, which may be a tuple or a descriptor."""
    if isinstance(x, kind):
        return change(x)
    if isinstance(x, tuple):
        return tuple(_replace(item, kind, change, as_base) for item in x)
    if hasattr(x, "block_shape"):
        x = copy.copy(x)
        x.base = as_base(change(x.base))
    return x


class _Launched(NamedTuple):
    compiled: Any
    gpu: int
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]

    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        _replace(self.arguments, Tensor, found.append)
        return found

    def emptied(self, stand_in: Callable[[Tensor], int]) -> Callable[[Sequence[int]], replay.Bound]:
        return partial(_bind, *self[:3], _replace(self.arguments, Tensor, lambda x: _Place(stand_in(x))))


def _bind(compiled: Any, gpu: int, grid: Sequence[int], arguments: Any, addresses: Sequence[int]) -> replay.Bound:
    """Triton's launcher runs up to its last step, whose arguments hold the encoded descriptors."""
    _enter_context(gpu)
    launcher, caught = copy.copy(compiled.run), list[Any]()
    last_step, launcher.launch = _intercepted(launcher.launch, lambda *final: caught.extend(final))
    stream = torch.cuda.current_stream(gpu).cuda_stream
    arguments = _replace(arguments, _Place, lambda place: addresses[place.number], _Base)
    launcher(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)
    return last_step, caught


def _intercepted(launch: Any, catch: Callable[..., None]) -> tuple[Any, Any]:
    """The innermost function that `launch` is known to call, and `launch` with `catch` in its place."""
    if not isinstance(launch, FunctionType) or "launcher" not in launch.__code__.co_freevars:
        return launch, catch
    cells = dict(zip(launch.__code__.co_freevars, launch.__closure__ or (), strict=True))
    closure = tuple((cells | {"launcher": CellType(catch)}).values())
    return cells["launcher"].cell_contents, FunctionType(launch.__code__, launch.__globals__, closure=closure)
