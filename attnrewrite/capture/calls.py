"""What can be told of a node from its target alone."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate
from torch.fx.traceback import get_current_meta

from ..compat.nodes import MAKE_DUAL, UNPACK_DUAL
from ..compat.operators import Operator, OperatorPacket, argument_names

TRUSTED_MODULES = {"torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._C._special"}
TRUSTED_MODULES |= {"torch._C._linalg", "torch._tensor", "_operator", "einops.einops"}
# These change a tensor's shape, storage or place in autograd, so that its example value no longer describes its past.
RESHAPERS = {"as_strided_", "detach_", "requires_grad_", "resize_", "resize_as_", "set_", "squeeze_", "swapaxes_"}
RESHAPERS |= {"swapdims_", "t_", "transpose_", "unsqueeze_", "register_hook", "retain_grad", "setattr"}
SIZE_READERS = {"size", "sym_size", "numel", "sym_numel", "stride", "sym_stride", "dim"}
LIKE = re.compile(r"(zeros|ones|full|empty)_like|new_(zeros|ones|full|empty)")
LIKE_SECOND = {"type_as", "to", "expand_as", "view_as", "reshape_as"}
PADS = {"jagged_to_padded_dense", "jagged_2d_to_dense", "_jagged_to_padded_dense_forward"}  # of fbgemm and of torch
LIBRARIES = f"{torch.__path__[0]}/", f"{Path(__file__).parents[1]}/"
CALLS_THE_MODEL = f"{Path(__file__).parents[1]}/compile/"  # as `explain` does
SDPA = "scaled_dot_product_attention"
WHOLE = "attnrewrite_whole"  # see `dtensors.py`


def name_of(node: fx.Node) -> str:
    """`softmax` for the method, the function and the ATen operator alike."""
    target: Any = node.target
    if isinstance(target, Operator):
        return target.overloadpacket.__name__
    if target is getattr:
        return str(node.args[1])
    return target if isinstance(target, str) else getattr(target, "__name__", str(target))


def is_aten(node: fx.Node) -> bool:
    return isinstance(node.target, Operator) and node.target.namespace == "aten"


def is_operator(node: fx.Node) -> bool:
    return isinstance(node.target, Operator)


def resolved(node: fx.Node) -> fx.Node:
    """Makes a call of an operator that has just one overload name it."""
    if isinstance(node.target, OperatorPacket) and node.target.overloads() == ["default"]:
        node.target = node.target.default
    return node


def is_traceable(node: fx.Node) -> bool:
    """Whether the node is torch's own, so that its trace holds all that it does, its gradient included."""
    if name_of(node) in RESHAPERS or name_of(node) in ("data", "backward", MAKE_DUAL, UNPACK_DUAL):
        return False
    if node.op == "call_method" or node.target is getattr or isinstance(node.target, OperatorPacket):
        return True
    return node.op == "call_function" and getattr(node.target, "__module__", None) in TRUSTED_MODULES


def run(node: fx.Node, values: dict[fx.Node, Any], literal: Callable[[Any], Any] = lambda x: x) -> Any:
    """Calls the node's target on the values of its inputs. Its other arguments go through `literal`."""
    args: Any
    args, kwargs = map_aggregate(
        (node.args, node.kwargs), lambda x: values[x] if isinstance(x, fx.Node) else literal(x)
    )
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def arguments(node: fx.Node) -> dict[str, Any]:
    """The arguments of an ATen node by name, with defaults filled in. `self` is called `input`."""
    assert isinstance(node.target, Operator)
    named = {}
    for n, (name, default) in enumerate(argument_names(node.target)):
        named["input" if name == "self" else name] = (
            node.args[n] if n < len(node.args) else node.kwargs.get(name, default)
        )
    return named


def data_inputs(node: fx.Node) -> list[fx.Node]:
    """The inputs whose elements the node may read, as opposed to their shape and dtype."""
    name = name_of(node)
    if name in SIZE_READERS or name == "shape" or LIKE.fullmatch(name):
        return [x for x in node.all_input_nodes if x is not node.args[0] or x in node.args[1:]] if node.args else []
    if name in LIKE_SECOND and node.args and isinstance(node.args[0], fx.Node):
        return [node.args[0]]
    return node.all_input_nodes


def data_users(node: fx.Node) -> list[fx.Node]:
    """The users that may read the node's elements."""
    return [user for user in node.users if node in data_inputs(user)]


def may_write(node: fx.Node) -> bool:
    """Whether the node could change an input without Dynamo's example run having bumped its version."""
    name = name_of(node)
    if isinstance(node.target, Operator | OperatorPacket):
        return True
    return name in ("setitem", "setattr") or name.endswith("_") or "mutation" in name or "batch_norm" in name


def detaches(node: fx.Node) -> bool:
    return node.op.startswith("call") and name_of(node) in ("detach", "data", "_get_data_attr")


def is_differentiable(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or value.is_floating_point() or value.is_complex()


def is_random(node: fx.Node) -> bool:
    return isinstance(node.target, Operator) and torch.Tag.nondeterministic_seeded in node.target.tags


def is_item_of_tuple(node: fx.Node) -> bool:
    return node.target is operator.getitem and isinstance(example(node.args[0]), tuple | list)


def example(value: Any) -> Any:
    """The fake value of a node; any other argument is its own."""
    if not isinstance(value, fx.Node):
        return value
    return value.meta[WHOLE] if WHOLE in value.meta else value.meta.get("example_value", value.meta.get("val"))


def _frame(meta: dict[str, Any]) -> tuple[str, ...]:
    """File, line and text of the innermost frame that is neither ours nor torch's own, wherever that was installed."""
    frames = re.findall(r'File "([^"]+)", line (\d+)[^\n]*(?:\n +(?!File ")(.*))?', meta.get("stack_trace") or "")
    frames = [x for x in frames if not x[0].startswith(CALLS_THE_MODEL)]
    outside = [x for x in frames if not x[0].startswith(LIBRARIES) and "-packages/torch/" not in x[0]]
    return (outside or frames or [_innermost_forward(meta)])[-1]


def _innermost_forward(meta: dict[str, Any]) -> tuple[str, ...]:
    """Where that module's `forward` is defined. Dynamo notes no frame within torch's own layers."""
    kinds = [kind for _, kind in (meta.get("nn_module_stack") or {}).values()]
    forward: Any = getattr(kinds[-1], "forward", None) if kinds else None
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return (code.co_filename, str(code.co_firstlineno)) if code else ()


def captured_as(node: fx.Node) -> str | None:
    """The name of the function or the layer of torch that Dynamo saw, of which the node may be one step."""
    stack = node.meta.get("source_fn_stack")
    return getattr(stack[-1][1], "__name__", None) if stack else None


def source_line(node: fx.Node) -> str:
    """`file:line`"""
    return ":".join(_frame(node.meta)[:2]) or "unknown"


def traced_source_line() -> str:
    """Of the node that a compiler is tracing through, or empty if it does not say."""
    return ":".join(_frame(get_current_meta())[:2])


def source_text(node: fx.Node) -> str | None:
    return "".join(_frame(node.meta)[2:]).strip() or None


def module_path(node: fx.Node) -> str | None:
    """Of the innermost module that is more than a softmax. Dynamo's paths start at a local variable."""
    paths = [path for path, kind in (node.meta.get("nn_module_stack") or {}).values() if not _is_step(kind)]
    path = re.sub(r"^[LG]\['\w+'\]|\._modules|\._orig_mod|['\]]", "", paths[-1]) if paths else ""
    return path.replace("[", ".").strip(".") or None


def _is_step(kind: Any) -> bool:
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2] in ("Softmax", "SiLU", "ReLU", "Sigmoid")


def graphs_of(module: fx.GraphModule) -> list[fx.Graph]:
    return [x.graph for x in module.modules() if isinstance(x, fx.GraphModule)]
