"""A plan's launches as calls of the CUDA driver.

Triton's launcher parses each argument and builds each TMA descriptor anew, which takes longer than a short kernel runs.
Here all arguments of a plan lie in one block of memory. A call writes those that change with one
`struct.pack_into`, and the driver's functions get the same pointers into it every time.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from ..compat import cuda
from .numbers import PlanSource, Size, simplest

WORD, MAX_WORDS = 8, 2048
FORMATS = {4: "i4x", 8: "q"}  # by the bytes of an integer. Each takes a word
TENSOR_MAP = 128  # bytes of a TMA descriptor
INVALID_CONTEXT, OUT_OF_MEMORY = 201, 2
PROGRAMMATIC_SERIALIZATION = 6  # the launch attribute that lets a kernel start while the one before it still runs
L2_PROMOTION_128_BYTES = 2
# Up to this version, the driver sets a bit in a descriptor that must be clear for a small tensor, as in CUTLASS.
LAST_FAULTY_DRIVER, FAULTY_BIT, SMALL_TENSOR_BYTES = 13010, 1 << 21, 128 * 1024


@cache
def library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _version() -> int:
    library().cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return version.value


class Kernel(NamedTuple):
    """One that is loaded on a GPU."""

    handle: int
    threads: int
    shared_bytes: int


class TensorMap(NamedTuple):
    """How TMA moves the tiles of a tensor. Axes start with the outermost, and the numbers are the driver's."""

    element_type: int
    itemsize: int
    swizzle: int
    box: Sequence[int]


def _are_fixed(values: Sequence[Size]) -> bool:
    return all(isinstance(simplest(x), int) for x in values)


class Launches:
    """Collects the steps of a plan. An argument is the address of its value, as `integer` and `tensor_map` give it."""

    def __init__(self, source: PlanSource, gpu: int) -> None:
        self._source, self._gpu = source, gpu
        self._memory = (ctypes.c_uint64 * (2 * MAX_WORDS))()  # the packed words, then what never changes
        self._start = ctypes.addressof(self._memory)
        self._free = self._start + WORD * MAX_WORDS
        self._formats: list[str] = []
        self._values: list[str] = []
        self._known: dict[tuple[Any, ...], int] = {}
        self._steps: list[str] = []
        library().cuCtxGetCurrent(ctypes.byref(context := ctypes.c_void_p()))
        self._context = context

    def _packed(self, formats: Sequence[str], values: Sequence[Size]) -> int:
        """The address of consecutive words. Each call fills them, unless they never change."""
        if (key := (*formats, *map(str, values))) not in self._known and _are_fixed(values):
            self._known[key] = self._constant(struct.pack(f"={''.join(formats)}", *map(simplest, values)))
        elif key not in self._known:
            self._known[key] = self._start + WORD * len(self._formats)
            self._formats += formats
            self._values += map(str, values)
        return self._known[key]

    def _constant(self, data: bytes, alignment: int = WORD) -> int:
        address = -(-self._free // alignment) * alignment
        self._free = address + len(data)
        if len(self._formats) > MAX_WORDS or self._free > self._start + ctypes.sizeof(self._memory):
            raise ValueError("the kernels of this call take too many arguments")
        ctypes.memmove(address, data, len(data))
        return address

    def integer(self, value: Size | str, size: int = WORD) -> int:
        return self._packed([FORMATS[size]], [value])

    def tensor_map(self, base: str, shape: Sequence[Size], strides: Sequence[Size], how: TensorMap, small: bool) -> int:
        """`base` is the source of its address. `small` says that it spans less than `SMALL_TENSOR_BYTES`."""
        if (key := (base, *map(str, (*shape, *strides)), str(how))) in self._known:
            return self._known[key]
        rank, pointer = len(shape), ctypes.c_void_p
        lengths = self._packed(["q"] * rank, shape[::-1])
        steps = self._packed(["q"] * (rank - 1), [n * how.itemsize for n in strides[-2::-1]])
        box, ones = (self._constant(struct.pack(f"{rank}I", *x)) for x in (how.box[::-1], [1] * rank))
        made = self._known[key] = self._constant(bytes(TENSOR_MAP), TENSOR_MAP)
        address, layout = pointer.from_address(self.integer(base)), map(pointer, (lengths, steps, box, ones))
        options = 0, how.swizzle, L2_PROMOTION_128_BYTES, 0  # no interleaving, and zeros beyond the tensor
        encoding = library().cuTensorMapEncodeTiled, (pointer(made), how.element_type, rank, address, *layout, *options)
        if _are_fixed([*shape, *strides]):  # it is encoded now, with a null address
            self._retry(encoding[0](*encoding[1]), *encoding)
            self._call(library().cuTensorMapReplaceAddress, (pointer(made), address))
        else:
            self._call(*encoding)
        if small and _version() <= LAST_FAULTY_DRIVER:
            self.run(f"{self._source.name_of(ctypes.c_uint64.from_address(made + WORD))}.value &= ~{FAULTY_BIT}")
        return made

    def launch(self, kernel: Kernel, programs: Size, early: bool, arguments: Sequence[int]) -> None:
        attribute = self._constant(struct.pack("i4xi60x", PROGRAMMATIC_SERIALIZATION, 1))
        geometry = programs, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes, 0
        config = self._packed(["II"] * 4 + ["Q"] * 3, [*geometry, "stream", attribute, int(early)])
        pointers = config, kernel.handle, self._constant(struct.pack(f"{len(arguments)}Q", *arguments)), None
        self._call(library().cuLaunchKernelEx, tuple(map(ctypes.c_void_p, pointers)))

    def _call(self, function: Callable[..., int], arguments: Sequence[Any]) -> None:
        call, given, retry = map(self._source.name_of, (function, arguments, self._retry))
        self.run(f"if error := {call}(*{given}): {retry}(error, {call}, {given})")

    def run(self, line: str) -> None:
        self._steps.append(line)

    def _retry(self, error: int, function: Callable[..., int], arguments: Sequence[Any]) -> None:
        """A new thread has no context until something makes one current."""
        if error == INVALID_CONTEXT:
            error = library().cuCtxSetCurrent(self._context) or function(*arguments)
        if error:
            library().cuGetErrorString(error, ctypes.byref(text := ctypes.c_char_p()))
            kind = torch.OutOfMemoryError if error == OUT_OF_MEMORY else RuntimeError
            raise kind(f"CUDA error {error}: {(text.value or b'unknown').decode()}")

    def lines(self) -> list[str]:
        """The plan's source for all launches. If an integer has outgrown its 32 bits, the plan refuses the call."""
        name, pack = self._source.name_of, struct.Struct("=" + "".join(self._formats)).pack_into
        return [
            f"stream = {name(cuda.current_stream)}({self._gpu})",
            f"with {name(threading.Lock())}:",
            f"    try: {name(pack)}({name(self._memory)}, 0, {', '.join(self._values)})",
            f"    except {name(struct.error)}: return None",
            *(f"    {step}" for step in self._steps),
        ]
