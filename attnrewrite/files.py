"""Where caches lie, what keeps them fresh, and how to write a file so that it is either whole, or as it was."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import BinaryIO

CACHE_VARIABLE = "ATTNREWRITE_CACHE_DIR"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "attnrewrite")
    return Path(os.environ.get(CACHE_VARIABLE) or default)


@cache
def fingerprint() -> str:
    """A digest of our source, the version in `__init__.py` included, for the keys of PyTorch's caches."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:16]


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    if Path(path).exists() and not Path(path).is_file():  # such as /dev/stdout; a folder raises
        with open(path, "wb") as file:
            yield file
        return
    path = Path(path).resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))
