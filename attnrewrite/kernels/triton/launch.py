"""Adds Triton kernels to a launch plan: builds them side by side, and writes the steps that launch them."""

from __future__ import annotations

import logging
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch

from ...compat import triton_compiler
from ...runtime import driver, faults
from ...runtime.faults import Rejected
from ...runtime.gpus import gpu_of
from ...runtime.numbers import Number, Size, example_of, make_conditions, simplest
from ...runtime.plans import Buffer, Draft, LaunchPlan
from ...spec.isolation import in_threads
from . import device as devices
from .codegen.build import is_interpreted
from .layout import Descriptor, Unspecialised

log = logging.getLogger("attnrewrite")
_building = threading.Lock()  # Triton's settings belong to the process
_loaded: dict[tuple[str, int], driver.Kernel] = {}  # for good, as a CUDA graph may hold any of them
_starved: set[str] = set()  # kernels that wanted too many registers, so that the assembler gave them hardly any
TENSOR_MEMORY = 512  # columns
REGISTERS, MAX_REGISTERS, STARVED_REGISTERS = 2**16, 255, 64  # of a multiprocessor, and of a thread


@dataclass
class Launch:
    function: Any
    programs: Size
    arguments: dict[str, Any]
    examples: dict[str, Any]  # what Triton sees of the arguments, and builds the kernel for
    options: Mapping[str, Any]
    early: bool
    compiled: Any = None
    error: Exception | None = None


class KernelDraft(Draft):
    """`launches_early` says that the GPU has programmatic dependent launch. `check` raises for a faulty kernel."""

    def __init__(
        self,
        arguments: Sequence[Any],
        device: torch.device,
        exact: bool,
        launches_early: bool,
        check: Callable[[Any], object],
    ) -> None:
        super().__init__(arguments, device, exact)
        self.launches_early, self._check = launches_early and not is_interpreted(), check
        self._gpu = device.index if device.type == "cuda" else -1
        self._steps: list[Launch | str] = []

    def launch(
        self,
        module: ModuleType,
        name: str,
        programs: Size,
        given: Mapping[str, Any],
        early: bool = False,
        **options: Any,
    ) -> Launch:
        """The kernel takes from `given` what its parameters name. An `early` one must call `await_inputs`."""
        function, arguments, loose = bound(module, name, given)
        examples = {name: _example(Unspecialised(x) if name in loose else x) for name, x in arguments.items()}
        options = _for_amd(options) if devices.is_rocm() else options
        launch = Launch(function, programs, arguments, examples, options, self.launches_early and early)
        if programs > 0:
            self._steps.append(launch)
        return launch

    @property
    def launches(self) -> list[Launch]:
        return [x for x in self._steps if isinstance(x, Launch)]

    def run(self, function: Callable[..., object], *arguments: Any) -> None:
        """Calls PyTorch code at this place among the launches."""
        self._steps.append(self.call_of(function, *arguments))

    def build(self, *others: KernelDraft) -> None:
        """Gives each launch its kernel or its error. A cache that is damaged or read-only gives way to an empty one."""
        launches = (x for draft in (self, *others) for x in draft._steps if isinstance(x, Launch))
        if not (pending := [x for x in launches if not (x.compiled or x.error)]):
            return
        folder = triton_compiler.cache_folder(max(self._gpu, 0))
        self._build_in(folder, pending)
        for launch in filter(_may_build_yet, pending):  # alone, as `ast.parse` can fail when threads use it at once
            self._build_in(folder, [launch])
        for launch in filter(_may_build_yet, pending):
            log.debug("Triton fails, perhaps for its cache: %r", launch.error)
            triton_compiler.forget_kernels(launch.function)
            with tempfile.TemporaryDirectory(prefix="attnrewrite-") as scratch:
                self._build_in(scratch, [launch])
            if not launch.error:
                _warn(folder)

    def _build_in(self, folder: str, launches: list[Launch]) -> None:
        import triton

        def attempt(launch: Launch) -> None:
            try:
                launch.compiled, launch.error = self.compile(launch), None
            except Exception as error:
                launch.error = error

        with _building, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            firsts = {x.function: x for x in reversed(launches)}  # the others are likely to find its kernel cached
            in_threads(partial(attempt, x) for x in firsts.values())
            in_threads(partial(attempt, x) for x in launches if firsts[x.function] is not x)

    def compile(self, launch: Launch) -> Any:
        """In a thread of its own."""
        if is_interpreted():
            return launch.function
        torch.cuda.set_device(self._gpu)
        compiled = self._compile_and_load(launch, launch.options)
        if compiled.hash in _starved:
            if self.is_traced:
                raise Rejected(f"{compiled.name} needs a cap on its registers, which Inductor would not pass on")
            most = min(MAX_REGISTERS, REGISTERS // (32 * compiled.metadata.num_warps))
            return self._compile_and_load(launch, {**launch.options, "maxnreg": launch.options.get("maxnreg") or most})
        return compiled

    def _compile_and_load(self, launch: Launch, options: Mapping[str, Any]) -> Any:
        compiled = triton_compiler.compile_kernel(launch.function, launch.examples, options)
        _check_room(compiled, self.device)
        if devices.is_rocm():
            triton_compiler.build_launcher(compiled)
        elif (key := (compiled.hash, self._gpu)) not in _loaded:
            self._check(compiled)
            _loaded[key] = _load(compiled, self._gpu)
        return compiled

    def _build_or_raise(self) -> None:
        self.build()
        for step in self._steps:
            if isinstance(step, Launch) and step.error:
                raise step.error

    def plan(self, results: Sequence[Buffer]) -> LaunchPlan:
        self._build_or_raise()
        if is_interpreted() or devices.is_rocm():
            return self.finish([x if isinstance(x, str) else self._by_triton(x) for x in self._steps], results)
        with torch.cuda.device(self._gpu):
            torch.cuda.set_device(self._gpu)  # which gives a new thread its context
            launches = driver.Launches(self.source, self._gpu)
        for step in self._steps:
            launches.run(step) if isinstance(step, str) else self._add(launches, step)
        return self.finish(launches.lines(), results)

    def _add(self, launches: driver.Launches, launch: Launch) -> None:
        """A descriptor is passed as its tensor map, its shape and its strides."""
        maps, given = triton_compiler.tensor_maps(launch.compiled), list[tuple[int, int]]()

        def add(value: Size | str, size: int) -> None:
            given.append((launches.integer(value, size), size))

        for kind, x in triton_compiler.parameters(launch.compiled, launch.arguments):
            if isinstance(x, Descriptor):
                how = driver.TensorMap(*next(maps))
                tensor_map = launches.tensor_map(str(x.base.address), x.shape, x.strides, how, x.is_small)
                given.append((tensor_map, driver.TENSOR_MAP))
                for n, size in (*((n, 4) for n in x.shape), *((n, 8) for n in x.strides)):
                    add(n, size)
            elif isinstance(x, Buffer):
                add(x.address, 8)
            else:
                add(x.value if isinstance(x, Unspecialised) else x, {"i32": 4, "i64": 8}[kind])
        for _ in range(triton_compiler.scratch_pointers(launch.compiled, [size for _, size in given])):
            add(0, 8)
        kernel = _loaded[launch.compiled.hash, self._gpu]
        launches.launch(kernel, launch.programs, launch.early, [place for place, _ in given])

    def _by_triton(self, launch: Launch) -> str:
        """Through its interpreter, or its own launcher."""

        def source_of(x: Any) -> str:
            if isinstance(x, Descriptor):
                return self.call_of(x.describe, x.base, list(x.shape), list(x.strides))
            if not isinstance(x, tuple):
                return repr(x.value if isinstance(x, Unspecialised) else x)
            make = getattr(type(x), "_make", tuple)
            return f"{self.source.name_of(make)}([{', '.join(map(source_of, x))}])"

        arguments = ", ".join(map(source_of, launch.arguments.values()))
        return f"{self.source.name_of(launch.compiled)}[{launch.programs}, 1, 1]({arguments})"


def bound(module: ModuleType, name: str, given: Mapping[str, Any]) -> tuple[Any, dict[str, Any], set[str]]:
    """The kernel, its arguments, and the names of those that it is never specialised on."""
    function, given = getattr(module, name), {**given, "DIGEST": module.DIGEST}
    arguments = {parameter: given[parameter] for parameter in function.arg_names}
    return function, arguments, set() if is_interpreted() else triton_compiler.never_specialised(function)


def _example(x: Any) -> Any:
    """Triton builds a kernel anew if an integer starts or stops being 1 or a multiple of 16, and so does the plan."""
    if isinstance(x, Unspecialised):
        return 3 if -(2**31) <= example_of(x.value) < 2**31 else 2**31 + 3
    if isinstance(x, Number):
        make_conditions(x == 1 or x % 16 == 0)
        return x.example
    if isinstance(x, Buffer):
        return triton_compiler.Pointer(x.dtype, x.starts_aligned)
    if isinstance(x, Descriptor):
        return x.example()
    if isinstance(x, tuple):
        return getattr(type(x), "_make", tuple)(map(_example, x))
    return simplest(x)


def _for_amd(options: Mapping[str, Any]) -> dict[str, Any]:
    """Its compiler caps no registers, and would join a product and a sum that must round apart."""
    return {name: x for name, x in options.items() if name != "maxnreg"} | {"enable_fp_fusion": False}


def _check_room(compiled: Any, device: torch.device) -> None:
    """For a kernel that overflows Blackwell's tensor memory, Triton compiles nothing but a trap."""
    if (columns := triton_compiler.tensor_memory(compiled)) > TENSOR_MEMORY:
        raise Rejected(f"{compiled.name} needs {columns} columns of tensor memory, and the GPU has {TENSOR_MEMORY}")
    gpu, shared = gpu_of(device), compiled.metadata.shared
    if gpu and shared > gpu.shared_bytes:
        raise Rejected(f"{compiled.name} needs {shared:,} bytes of shared memory, and the GPU has {gpu.shared_bytes:,}")


def _load(compiled: Any, gpu: int) -> driver.Kernel:
    shared, threads = compiled.metadata.shared, 32 * compiled.metadata.num_warps
    handle, registers, spilled, most = triton_compiler.load(compiled, gpu)
    if registers <= STARVED_REGISTERS < spilled:
        _starved.add(compiled.hash)
    if threads > most:
        raise Rejected(f"{compiled.name} has {threads} threads, and the registers suffice for {most}")
    return driver.Kernel(handle, threads, shared)


def _may_build_yet(launch: Launch) -> bool:
    return bool(launch.error and not isinstance(launch.error, Rejected) and not faults.is_out_of_memory(launch.error))


@cache
def _warn(folder: str) -> None:
    log.warning("Triton's cache %s is damaged or cannot be written; delete it, or set TRITON_CACHE_DIR", folder)
