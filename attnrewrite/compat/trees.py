"""Pytrees: PyTorch's nested containers of tensors."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils import _pytree
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["copying_trees", "is_known_tree_type", "register_tree_stand_in", "tree_leaves", "tree_map", "tree_map_only"]


@contextlib.contextmanager
def copying_trees() -> Iterator[None]:
    """Torch warns about its own code when a tree spec is copied."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        yield


def is_known_tree_type(name: str) -> bool:
    return name in _pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE


def register_tree_stand_in(name: str) -> None:
    class StandIn:
        def __init__(self, children: Any, context: Any) -> None:
            self.children, self.context = list(children), context

    def same(context: Any) -> Any:
        return context

    def with_keys(x: StandIn) -> Any:
        return [(_pytree.SequenceKey(n), child) for n, child in enumerate(x.children)], x.context

    _pytree._private_register_pytree_node(
        StandIn,
        lambda x: (x.children, x.context),
        StandIn,
        serialized_type_name=name,
        to_dumpable_context=same,
        from_dumpable_context=same,
        flatten_with_keys_fn=with_keys,
    )
