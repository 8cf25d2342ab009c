"""The one place where kernels are launched."""

from __future__ import annotations

import copy
import logging
import tempfile
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat import private
from ...runtime import faults, replay
from .codegen.build import is_interpreted
from .device import is_hopper
from .sm90 import audit

log = logging.getLogger("attnrewrite")
_compiling = threading.Lock()


class Launch:
    """One kernel, on one grid unless a call says otherwise.

    Only the first call goes through Triton's dispatch, which costs more than a short kernel runs. Later calls must
    therefore pass the same numbers, and tensors of the same dtype and alignment.
    """

    def __init__(self, kernel: Any, device: torch.device, programs: int, **options: int) -> None:
        self._kernel, self._programs, self._options = kernel, programs, options
        self._gpu = device.index if device.type == "cuda" else -1
        self._interprets, self._audits = is_interpreted(), is_hopper(device)
        self._compiled: Any = None

    def __call__(self, *arguments: Any, programs: int = 0) -> None:
        grid = programs or self._programs, 1, 1
        with torch.cuda.device(self._gpu):  # Triton launches on the current GPU
            _enter_context(self._gpu)
            if self._interprets:
                return self._kernel[grid](*arguments, **self._options)
            if self._compiled is None:
                self._compiled = self._compile(grid, arguments)
            self._compiled[grid](*arguments)
        replay.note(lambda: _Launched(self._compiled, self._gpu, grid, arguments))

    def _compile(self, grid: tuple[int, ...], arguments: Sequence[Any]) -> Any:
        """Triton fails if its cache is damaged or cannot be written, so it gets a second try with an empty one."""
        import triton

        with _compiling, triton.knobs.cache.scope():
            try:
                triton.knobs.cache.dir = private.triton_cache_folder(max(self._gpu, 0))
                return self._load(grid, arguments)
            except (triton.OutOfResources, triton.CompilationError, audit.Miscompiled):
                raise
            except Exception as error:
                if faults.is_out_of_memory(error):
                    raise
                folder, cause = triton.knobs.cache.dir, faults.cause_of(error)
            self._kernel.device_caches.clear()
            with tempfile.TemporaryDirectory(prefix="attnrewrite-") as scratch:
                triton.knobs.cache.dir = scratch
                compiled = self._load(grid, arguments)
        log.debug("Triton's cache fails: %s", cause)
        _warn(folder)
        return compiled

    def _load(self, grid: tuple[int, ...], arguments: Sequence[Any]) -> Any:
        compiled = self._kernel.warmup(*arguments, grid=grid, **self._options)
        compiled = audit.checked(compiled) if self._audits else compiled
        compiled[grid]  # loads it, which shows whether it fits
        return compiled


@cache
def _warn(folder: str) -> None:
    log.warning("Triton's cache %s is damaged or cannot be written; delete it, or set TRITON_CACHE_DIR", folder)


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
