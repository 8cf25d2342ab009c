"""Gives each process of a job a report file of its own."""

from __future__ import annotations

import json
import os
from pathlib import Path

OWNERS = "ATTNREWRITE_REPORT_OWNERS"  # the process that writes each file, in a form that its children inherit


def claim(path: Path, rank: int | None = None) -> Path:
    """The file for this process. If an ancestor has claimed the name, it gets this process's id."""
    path = path if rank is None else path.with_stem(f"{path.stem}.rank{rank}")
    owners, process = json.loads(os.environ.get(OWNERS) or "{}"), os.getpid()
    if str(path) not in owners:
        owners[str(path)] = process
        os.environ[OWNERS] = json.dumps(owners)
    is_shared = path.exists() and not path.is_file()  # such as a terminal or a pipe
    return path if owners[str(path)] == process or is_shared else path.with_stem(f"{path.stem}.pid{process}")


def remove_earlier_file(path: Path) -> None:
    """It would pass for this job's. Those of other processes stay, as a job on another machine may be writing them."""
    if path.is_file() and not (path.is_relative_to("/dev") or path.is_relative_to("/proc")):  # such as /dev/stdout
        path.resolve().unlink(missing_ok=True)  # a link that the user named stays
