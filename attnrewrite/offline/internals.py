"""The private torch APIs that only stored programs need."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..compat.private import Operator, is_faking


def declares_aliases(op: Operator) -> bool:
    return any(x.alias_info for x in op._schema.arguments)


def is_composite(op: Operator) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def ignoring_guards(example: Any) -> contextlib.AbstractContextManager[Any]:
    env = example.fake_mode.shape_env
    return env.suppress_guards() if env else contextlib.nullcontext()


@contextlib.contextmanager
def refusing_guards(example: Any, error: Callable[[Any], Exception]) -> Iterator[None]:
    """Raises where code would come to depend on the example's dynamic sizes.

    Under `faking`, guards are dropped instead. Those are torch's own, for example values alone.
    """
    if (env := example.fake_mode.shape_env) is None:
        yield
        return

    def evaluate(expression: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_faking() and expression.free_symbols and env._maybe_evaluate_static(expression) is None:
            raise error(expression)
        with env.suppress_guards():
            return type(env).evaluate_expr(env, expression, *args, **kwargs)

    env.evaluate_expr = evaluate
    try:
        yield
    finally:
        del env.evaluate_expr


def attribute(module: fx.GraphModule, node: fx.Node) -> Any:
    return fx.graph_module._get_attr(module, str(node.target))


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


@contextlib.contextmanager
def copying_trees() -> Iterator[None]:
    """Torch warns about its own code when a tree spec is copied."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        yield


def with_graph(program: Any, module: fx.GraphModule, signature: Any) -> Any:
    """An `ExportedProgram` with another graph, and all else alike."""
    with copying_trees():
        result = program._update(module, signature)
    result._guards_code = list(program._guards_code)
    result._state_dict, result._constants = dict(program.state_dict), dict(program.constants)
    return result
