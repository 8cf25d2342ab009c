"""Compiles the kernels of packages for a GPU that is not there, from the source that Inductor copies."""

import sys
from dataclasses import replace
from unittest import mock

import torch
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code as copied_source

from attnrewrite.kernels.triton.carried import forward
from attnrewrite.kernels.triton.carried.draft import CarriedDraft
from attnrewrite.kernels.triton.launch import KernelDraft
from tests.kernels.triton.ahead_of_time import absent_gpu
from tests.offline.shipped import carrying, exported

HEADER = "import triton\nimport triton.language as tl\n\n\n@triton.jit\n"


def compile_the_copy(draft, launch):
    copy = getattr(PyCodeCache.load(HEADER + copied_source(launch.function)), launch.function.__name__)
    return KernelDraft.compile(draft, replace(launch, function=copy))


if __name__ == "__main__":
    built = []  # by several threads, whose prints would mix
    with (
        absent_gpu(sys.argv[1], lambda launch, kernel: built.append(kernel)),
        mock.patch.object(CarriedDraft, "compile", compile_the_copy),
        mock.patch.object(forward, "missing_support", return_value=None),
    ):
        for name in sys.argv[2:]:
            carrying(exported(name, torch.bfloat16))
    for kernel in built:
        print(kernel.name, "cp.async" in kernel.asm["ptx"])
