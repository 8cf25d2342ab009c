"""The private parts of `torch.export` and of its trees that files need."""

from __future__ import annotations

from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree


def archive_reader(file: BinaryIO) -> Any:
    return torch._C.PyTorchFileReader(file)


def load_exported(file: BinaryIO) -> ExportedProgram:
    """`torch.export.load` would answer a failure by trying an older format, which we have not inspected."""
    return load_pt2(file).exported_programs["model"]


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
