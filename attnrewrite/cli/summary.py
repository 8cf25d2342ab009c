"""In a script under the command `run`: records all that attnrewrite does, and prints the report at the end."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from functools import cache

from ..report import Report, record

_recording = contextlib.ExitStack()  # stays open until the process ends
_compiles = False


@cache
def start() -> Report:
    report = _recording.enter_context(record())
    atexit.register(_print, os.getpid())
    return report


def note_a_compile_call() -> None:
    global _compiles
    _compiles = True


def has_news() -> bool:
    return _compiles or start() != Report(graphs=0)


def _print(process: int) -> None:
    if os.getpid() == process and has_news():  # and not in a fork
        with contextlib.suppress(AttributeError, OSError, ValueError):  # the script may have closed it
            sys.stdout.flush()
        rank = os.environ.get("RANK")
        sys.stderr.write(f"rank {rank}: {start()}\n" if rank else f"{start()}\n")
