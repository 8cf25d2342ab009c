"""Exported programs, and the `.pt2` files that hold them."""

from __future__ import annotations

from typing import Any, BinaryIO

import torch
from torch import fx
from torch.export import ExportedProgram

from .trees import copying_trees

INPUT_CHECKS = "_guards_fn"  # the submodule with which `ExportedProgram.module()` checks its inputs


def with_graph(program: Any, module: fx.GraphModule, signature: Any) -> Any:
    """An `ExportedProgram` with another graph, and all else alike."""
    with copying_trees():
        result = program._update(module, signature)
    result._guards_code = list(program._guards_code)
    result._state_dict, result._constants = dict(program.state_dict), dict(program.constants)
    return result


def archive_reader(file: BinaryIO) -> Any:
    return torch._C.PyTorchFileReader(file)


def load_exported(file: BinaryIO) -> ExportedProgram:
    """`torch.export.load` would answer a failure by trying an older format, which we have not inspected."""
    from torch.export.pt2_archive._package import load_pt2

    return load_pt2(file).exported_programs["model"]
