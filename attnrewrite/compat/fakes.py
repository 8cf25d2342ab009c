"""Fake tensors, which have a shape and no data, and tracing with them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.fx.experimental.proxy_tensor import make_fx

from .dispatch import own_pre_dispatch_modes, without_dispatch_modes
from .trees import tree_leaves, tree_map_only
from .wrappers import is_wrapped

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_faking = ContextVar("faking", default=False)


def is_plain(value: object) -> bool:
    """Whether this stands for an ordinary dense tensor: no subclass, and no wrapper of `torch.func`."""
    return type(value) is FakeTensor and value.layout == torch.strided and not is_wrapped(value)


def has_no_data(values: Any) -> bool:
    """Whether any tensor among them is fake, or wraps a fake one."""
    return any(isinstance(x, torch.Tensor) and is_fake(x) for x in tree_leaves(values))


def is_traced(x: torch.Tensor) -> bool:
    """Whether `x` is being traced. `torch.compiler.is_compiling()` alone also holds while another thread compiles."""
    return torch.compiler.is_dynamo_compiling() or (torch.compiler.is_compiling() and type(x) not in PLAIN_TENSORS)


@contextlib.contextmanager
def faking(example: torch.Tensor) -> Iterator[None]:
    """Computes on fake tensors of the example's own mode, which is not the mode that a backend is called in."""
    assert isinstance(example, FakeTensor)
    mode: FakeTensorMode = example.fake_mode
    fresh = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext()
    unhooked = torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing()  # such as a checkpoint's around us
    token = _faking.set(True)
    try:
        with torch._guards.tracing(None), mode, fresh, enable_python_dispatcher(), unhooked:
            yield
    finally:
        _faking.reset(token)


def is_faking() -> bool:
    return _faking.get()


def trace(fn: Callable[..., Any], values: Sequence[Any]) -> fx.GraphModule:
    """Records the ATen operators that `fn` calls, above autograd and autocast."""
    with own_pre_dispatch_modes():
        return make_fx(fn, pre_dispatch=True)(*values)


def constant_scalar(tensor: torch.Tensor) -> Any:
    """The number in a tensor that was made from a literal; None for any other tensor."""
    real = tensor.constant if isinstance(tensor, FakeTensor) else tensor
    with without_dispatch_modes():
        return real.item() if real is not None and real.dim() == 0 else None


def unify_fake_values(graphs: list[fx.Graph], stored: dict[fx.Node, torch.Tensor]) -> None:
    """Puts the values of all nodes in one fake mode. `make_fx` on real tensors gives each its own, and some none."""
    nodes = [x for graph in graphs for x in graph.nodes if "val" in x.meta]
    modes = [x.fake_mode for node in nodes for x in tree_leaves(node.meta["val"]) if isinstance(x, FakeTensor)]
    mode = modes[0] if modes else FakeTensorMode()

    def convert(x: torch.Tensor) -> torch.Tensor:
        if isinstance(x, FakeTensor) and x.fake_mode is mode:
            return x
        layout, options = (x.shape, x.stride()), {"dtype": x.dtype, "device": x.device}
        with mode:
            whole = torch.empty(x.untyped_storage().nbytes() // x.itemsize, **options)  # type: ignore[call-overload]
            return whole.as_strided(*layout, x.storage_offset())

    for node, value in (stored | {x: x.meta["val"] for x in nodes}).items():
        node.meta["val"] = tree_map_only(torch.Tensor, convert, value)
