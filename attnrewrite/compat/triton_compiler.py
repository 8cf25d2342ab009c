"""Compiles a Triton kernel, loads it, and reads how it takes its arguments. It holds for Triton 3.6 to 3.8."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

ENTRY = re.compile(r"\.entry \w+\((.*?)\)", re.DOTALL)
PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?")
SCRATCH_POINTERS = 2  # follow a kernel's own parameters, and are null unless it was instrumented
DRIVER_ELEMENT_TYPES = {8: 10, 9: 8, 10: 9}  # the others have the same number in the compiler and in the driver


@dataclass(frozen=True)
class Pointer:
    """Stands for any tensor of that dtype. AMD's compiler would give one of under 2 GiB short offsets."""

    dtype: Any
    is_aligned: bool

    def data_ptr(self) -> int:
        return 0 if self.is_aligned else self.dtype.itemsize

    def ptr_range(self) -> int:
        return 2**40


def cache_folder(gpu: int) -> str:
    """Inductor moves Triton's cache there for the whole process, but only in one that compiles a kernel of its own."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    return triton_cache_dir(gpu)


def compile_kernel(function: Any, arguments: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    return function.warmup(*arguments.values(), grid=(1,), **options)


def forget_kernels(function: Any) -> None:
    getattr(function, "device_caches", {}).clear()  # the interpreter has none


def never_specialised(function: Any) -> set[str]:
    return {x.name for x in function.params if x.do_not_specialize}


def load(compiled: Any, gpu: int) -> tuple[int, int, int, int]:
    """The driver's handle, a thread's registers and spilled words, and the most threads that it can run.

    Triton's own way would build a launcher with gcc.
    """
    import triton

    load_binary = triton.runtime.driver.active.utils.load_binary
    _, handle, registers, spilled, threads = load_binary(compiled.name, compiled.kernel, compiled.metadata.shared, gpu)
    return handle, registers, spilled, threads


def tensor_memory(compiled: Any) -> int:
    return getattr(compiled.metadata, "tmem_size", None) or 0  # AMD's compiler has no such field


def build_launcher(compiled: Any) -> None:
    """Loads the kernel as its first launch would, and raises if that fails."""
    compiled._init_handles()


def parameters(compiled: Any, arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The type and value of each argument that is not built in, with tuples flattened."""

    def leaves(kind: Any, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(kind, tuple):
            for pair in zip(kind, value, strict=True):
                yield from leaves(*pair)
        elif kind != "constexpr":
            yield kind, value

    return leaves(tuple(compiled.src.signature.values()), arguments.values())


def tensor_maps(compiled: Any) -> Iterator[tuple[int, int, int, list[int]]]:
    """For each descriptor in turn: the driver's element type, its bytes, the swizzle and the box."""
    for x in getattr(compiled.metadata, "tensordesc_meta", None) or ():
        yield DRIVER_ELEMENT_TYPES.get(x["elem_type"], x["elem_type"]), x["elem_size"], x["swizzle"], x["block_size"]


def scratch_pointers(compiled: Any, sizes: list[int]) -> int:
    """How many null pointers follow arguments of these sizes. It raises if the machine code expects anything else."""
    entry, metadata = ENTRY.search(compiled.asm["ptx"]), compiled.metadata
    expected = [int(bits) // 8 * int(count or 1) for bits, count in PARAMETER.findall(entry[1] if entry else "")]
    scratch = metadata.global_scratch_size or metadata.profile_scratch_size
    if expected != [*sizes, *[8] * SCRATCH_POINTERS] or scratch:
        raise RuntimeError(f"this Triton passes the arguments of {compiled.name} in an unknown way")
    return SCRATCH_POINTERS
