"""Compiles C++ into shared libraries, keeps them on disk, and loads them.

A file is named by a digest of all that went into it and a digest of its bytes. So a stale or damaged one is never
loaded, and writers need no lock.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
import weakref
from functools import cache, lru_cache
from pathlib import Path

import torch

from ...files import CACHE_VARIABLE, cache_folder, replacing
from ...runtime.faults import is_out_of_memory

log = logging.getLogger("attnrewrite")
SKELETON = Path(__file__).with_name("skeleton")
COMPILERS = "g++", "clang++", "c++"
FLAGS = (
    "-std=c++17 -O2 -fPIC -shared -fvisibility=hidden -fwrapv -fno-strict-aliasing -fno-math-errno -ffp-contract=fast"
)
VECTOR_FLAGS = {
    "AVX512": "-DLANES=16 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma",
    "AVX2": "-DLANES=8 -mavx2 -mfma",
}
BASELINE_FLAGS = "-DLANES=4"  # NEON, or SSE
MAX_LIBRARIES = 256  # that stay loaded
_building = threading.Lock()  # a thread that had to wait finds the file


class BuildError(RuntimeError):
    pass


class Unavailable(BuildError):
    """This machine lacks what it takes, so nothing was tried."""


def compiler() -> tuple[str, ...]:
    """`CXX` if it is set, as for Inductor."""
    named = shlex.split(os.environ.get("CXX", ""))
    for name, *rest in [named] if named else [[name] for name in COMPILERS]:
        if path := shutil.which(name):
            return path, *rest
    raise Unavailable(f"CXX names {named[0]!r}, which was not found" if named else "it needs g++ or clang++")


def vector_flags() -> str:
    return VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), BASELINE_FLAGS)


def library(source: str) -> ctypes.CDLL:
    """Builds or loads it; a recent failure is raised again. It is unloaded once the cache and all callers drop it."""
    if isinstance(outcome := _outcome(source), tuple):
        raise outcome[0](outcome[1])
    return outcome


@lru_cache(maxsize=MAX_LIBRARIES)
def _outcome(source: str) -> ctypes.CDLL | tuple[type[BuildError], str]:
    try:
        with _building:
            return _load_or_build(source, (*compiler(), *FLAGS.split(), *vector_flags().split()))
    except (BuildError, OSError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return Unavailable if isinstance(error, Unavailable) else BuildError, str(error)


def _load_or_build(source: str, command: tuple[str, ...]) -> ctypes.CDLL:
    folder, key = cache_folder() / "cpp", _digest((_toolchain(command) + source).encode())
    with contextlib.suppress(OSError):
        for path in folder.glob(f"{key}-*.so"):
            if path.stem == f"{key}-{_digest(path.read_bytes())}":
                return _load(path)
    with tempfile.TemporaryDirectory(prefix="attnrewrite-") as scratch:
        built = Path(scratch, f"{key}.so")
        _run([*command, "-iquote", str(SKELETON), "-x", "c++", "-", "-o", str(built)], source)
        try:
            return _keep(built.read_bytes(), folder, key)
        except OSError as error:
            loaded = _load_scratch(built, Path(command[0]).name)
            _warn(folder, error.strerror or "they do not load from there")
            return loaded


def _load(path: Path) -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(path))
    weakref.finalize(loaded, ctypes.CDLL(None).dlclose, ctypes.c_void_p(loaded._handle)).atexit = False
    return loaded


def _keep(code: bytes, folder: Path, key: str) -> ctypes.CDLL:
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(path := folder / f"{key}-{_digest(code)}.so") as file:
        file.write(code)
    try:
        return _load(path)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def _load_scratch(path: Path, maker: str) -> ctypes.CDLL:
    try:
        return _load(path)
    except OSError as error:
        cause = str(error).replace(f"{path}: ", "")
        raise BuildError(f"what {maker} built does not load; is it a C++ compiler? ({cause:.200})") from error


@cache
def _warn(folder: Path, cause: str) -> None:
    log.warning("cannot keep compiled kernels in %s (%s); set %s to another folder", folder, cause, CACHE_VARIABLE)


@cache
def _toolchain(command: tuple[str, ...]) -> str:
    headers = [path.read_text() for path in sorted(SKELETON.glob("*.h"))]
    return "\n".join([*command, _run([*command, "--version"]), platform.machine(), *headers])


def _run(command: list[str], source: str = "") -> str:
    done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if done.returncode:
        log.debug("%s fails on\n%s\nwith\n%s", shlex.join(command), source, done.stderr)
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0]).replace(f"{SKELETON}/", "")
        raise BuildError(f"{Path(command[0]).name} failed: {cause:.200}")
    return done.stdout


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]
