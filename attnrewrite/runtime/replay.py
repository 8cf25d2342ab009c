"""Repeats an operator's call without the Python that led to its launches.

The second call with the same arguments, the contents and addresses of tensors aside, is recorded. If it did nothing but
allocate and launch, later ones do just that. So what an operator launches must not depend on anything else.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..compat import private

log = logging.getLogger("attnrewrite")
aten = torch.ops.aten
ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten.zeros_like)
MAX_SCRIPTS, MAX_BINDINGS = 1024, 256
Operator = Callable[..., list[Tensor]]
Bound = tuple[Callable[..., Any], Sequence[Any]]  # a function and its arguments
Address = Callable[[Tensor], int]


class Launched(Protocol):
    def tensors(self) -> list[Tensor]: ...

    def emptied(self, stand_in: Callable[[Tensor], int]) -> Callable[[Sequence[int]], Bound]:
        """Binds the launch to a list of addresses, given each tensor's place in that list. It keeps no tensor."""


class _Script(NamedTuple):
    allocations: list[Callable[[], Tensor]]
    zeroed: list[int]
    constants: list[Tensor]  # such as a map that is kept
    launches: list[Callable[[Sequence[int]], Bound]]
    results: list[int]
    bindings: dict[tuple[int, ...], list[Bound]]  # the allocator soon hands out the same addresses again

    def __call__(self, addresses: list[int]) -> list[Tensor]:
        made = [allocate() for allocate in self.allocations]
        for n in self.zeroed:
            made[n].zero_()
        key = (*addresses, *map(Tensor.data_ptr, made))
        for launch, arguments in self.bindings.get(key) or self.bind(key):
            launch(*arguments)
        return [made[n] for n in self.results]

    def bind(self, addresses: tuple[int, ...]) -> list[Bound]:
        if len(self.bindings) >= MAX_BINDINGS:
            self.bindings.clear()
        every = [*addresses, *map(Tensor.data_ptr, self.constants)]
        bound = self.bindings[addresses] = [bind(every) for bind in self.launches]
        return bound


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: list[Tensor] = []
        self.zeroed: list[int] = []
        self.launches: list[Launched] = []
        self.complete = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is aten.zeros_like.default:
            self.zeroed.append(len(self.made))
        if op.overloadpacket in ALLOCATIONS:
            self.made.append(result)
        elif not op.is_view:
            self.complete = False
        return result

    def script(self, inputs: list[Tensor], results: list[Tensor]) -> _Script | None:
        known = [*inputs, *self.made]
        places, storages = {x.data_ptr(): n for n, x in enumerate(known)}, {_storage(x) for x in known}
        constants = [x for launch in self.launches for x in launch.tensors() if x.data_ptr() not in places]
        if not self.complete or len(places) < len(known) or any(_storage(x) in storages for x in constants):
            return None
        places |= {x.data_ptr(): n for n, x in enumerate(constants, len(known))}
        script = _Script(
            list(map(private.allocator, self.made)),
            self.zeroed,
            constants,
            [launch.emptied(lambda x: places[x.data_ptr()]) for launch in self.launches],
            [places[x.data_ptr()] - len(inputs) for x in results],
            {},
        )
        try:
            script.bind(tuple(map(Tensor.data_ptr, known)))
        except Exception as error:  # it relies on the internals of a launcher
            log.debug("a call cannot be replayed: %r", error)
            return None
        return script


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


_SEEN = object()
scripts: dict[tuple[Any, ...], Any] = {}  # None where a call cannot be replayed
_thread = threading.local()


def note(launch: Callable[[], Launched]) -> None:
    if recorder := getattr(_thread, "recorder", None):
        recorder.launches.append(launch())


def _key(operator: Operator, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], list[Tensor], list[int]]:
    """The key is empty if a tensor is of a subclass, whose address may mean nothing."""
    key, tensors = [operator, private.launch_state()], []
    for argument in arguments:
        if type(argument) is not list:
            argument = (argument,)
        key.append(len(argument))
        for x in argument:
            if isinstance(x, Tensor):
                if type(x) not in private.PLAIN_TENSORS:
                    return (), [], []
                tensors.append(x)
                key += x.shape, x.stride(), x.dtype, x.device
            else:
                key.append(x)
    addresses = list(map(Tensor.data_ptr, tensors))
    return (*key, len(set(addresses)), *[n % 16 for n in addresses]), tensors, addresses


def implement(library: torch.library.Library, name: str, operator: Operator, applies: Callable[..., bool]) -> None:
    """Registers an operator's implementation. Its calls are replayed where `applies` holds for their arguments."""

    def dispatched(*arguments: Any) -> list[Tensor]:
        if not applies(*arguments) or private.is_capturing_graph():
            return operator(*arguments)
        key, tensors, addresses = _key(operator, arguments)
        if isinstance(script := scripts.get(key, False), _Script):
            return script(addresses)
        if script is _SEEN:
            return _record(key, tensors, operator, arguments)
        results = operator(*arguments)
        if script is False and key:
            if len(scripts) >= MAX_SCRIPTS:
                scripts.clear()
            scripts[key] = _SEEN
        return results

    def undispatched(*arguments: Any) -> list[Tensor] | None:
        if not applies(*arguments) or private.is_capturing_graph():
            return None
        key, _, addresses = _key(operator, arguments)
        return script(addresses) if isinstance(script := scripts.get(key), _Script) else None

    library.impl(name, dispatched, "CompositeExplicitAutograd")
    private.try_ahead_of_dispatch(getattr(torch.ops.attnrewrite, name).default, undispatched)


def _record(key: tuple[Any, ...], inputs: list[Tensor], operator: Operator, arguments: Sequence[Any]) -> list[Tensor]:
    recorder = _thread.recorder = _Recorder()
    try:
        with private.in_this_thread(recorder):
            results = operator(*arguments)
    finally:
        _thread.recorder = None
    device = results[0].device
    on_current = device.type != "cuda" or device.index == torch.cuda.current_device()
    scripts[key] = recorder.script(inputs, results) if on_current else None
    return results
