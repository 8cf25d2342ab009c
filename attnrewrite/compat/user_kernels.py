"""Launches a Triton kernel so that a trace records it, and has AOTInductor compile the trace."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import torch

PACKAGE_OPTIONS = {
    "compile_threads": 1,  # our kernels can be found only in this process
    "assert_indirect_indexing": True,  # without it, they lose their own assertions too
    "triton_kernel_default_layout_constraint": "needs_fixed_stride_order",  # they are told the strides of the trace
}


def compile_package(program: torch.export.ExportedProgram, path: str, checks_its_inputs: bool) -> None:
    """Inductor runs each kernel once, by default on inputs that it makes up. One that checks them needs the example."""
    options = PACKAGE_OPTIONS | {"triton.autotune_with_sample_inputs": checks_its_inputs}
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=options)


def launch(
    kernel: Any, programs: Any, arguments: dict[str, Any], written: Collection[str], options: Mapping[str, int]
) -> None:
    """`wrap_triton` would guess what is `written`, and take any tensor that an address depends on."""
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_functional

    results = triton_kernel_wrapper_functional(
        kernel_idx=kernel_side_table.add_kernel(_configured(kernel, **options)),
        constant_args_idx=kernel_side_table.add_constant_args({}),
        grid=[(programs, 1, 1)],
        tma_descriptor_metadata={},
        kwargs=arguments,
        tensors_to_clone=list(written),
    )
    for name in written:
        arguments[name].copy_(results[name])


@cache
def _configured(kernel: Any, **options: int) -> Any:
    import triton

    return triton.autotune([triton.Config({}, **options)], key=[])(kernel)


def assert_when_it_runs(condition: Any, message: str) -> None:
    """Unlike `torch._check`, this stays in an AOTInductor package if the example's sizes settle it."""
    torch.ops.aten._assert_scalar.default(condition, message)
