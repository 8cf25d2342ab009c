"""`package`: an AOTInductor package that runs without attnrewrite."""

from __future__ import annotations

import copy
import os
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass

from ..compat.export import with_graph
from ..compat.user_kernels import compile_package
from ..files import replacing
from ..kernels.triton.carried.flat import PREFIX
from ..kernels.triton.sm90 import audit
from ..report import publish
from .carried import checks_offsets
from .graphs import copy_of
from .planning import Planner
from .programs import checked_options, rewrite_exported


def package(
    program: ExportedProgram,
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Fuses the program's attention, and compiles it with AOTInductor for a device of this machine.

    `target` is "cuda" or "cpu", and by default the device of the program, which is left unchanged.
    `torch._inductor.aoti_load_package(path)` loads the result. `record()` gives the report.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"package() takes the result of torch.export.export, not {type(program).__name__}")
    if target not in (None, "cuda", "cpu"):
        raise ValueError(f"a package is compiled for 'cuda' or 'cpu', and not for {target!r}")
    if target == "cuda" and not torch.cuda.is_available():
        raise ValueError("a package is compiled for the GPU of this machine, and torch sees none")
    if not program.example_inputs:
        raise ValueError("the program holds no example inputs; export it again, and leave them in")
    chosen = checked_options(options, portable=True)
    with replacing(path) as file, tempfile.TemporaryDirectory(prefix="attnrewrite-") as folder:
        program, findings = rewrite_exported(_moved(program, target), Planner(None, True, packages=True), chosen)
        compiled = Path(folder, "package.pt2")
        compile_package(program, str(compiled), checks_offsets(program.graph_module))
        _audit(compiled)
        with compiled.open("rb") as source:
            shutil.copyfileobj(source, file)
    publish(findings)


def _moved(program: ExportedProgram, target: str | None) -> ExportedProgram:
    """Torch's pass changes the program that it is given."""
    if target is None:
        return program
    return move_to_device_pass(
        with_graph(program, copy_of(program.graph_module), copy.deepcopy(program.graph_signature)), target
    )


def _audit(path: Path) -> None:
    """Inductor compiled our kernels anew, so their machine code is read again."""
    with zipfile.ZipFile(path) as archive:
        for code in (archive.read(name) for name in archive.namelist() if name.endswith(".cubin")):
            if PREFIX.encode() in code and (fault := audit.first_fault(code)):
                raise RuntimeError(f"ptxas miscompiled an attention kernel of the package: {fault}")
