"""Starts the script of the command `run`.

This process becomes a new Python, so the script's `__main__`, signals, tracebacks and exit status are Python's own.
`startup/sitecustomize.py` does the rest there, and in each process that the script starts.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

from .failure import Failure

OPTIONS = "ATTNREWRITE_RUN_OPTIONS"


def become_python(
    arguments: list[str], environment: dict[str, str], options: dict[str, Any], report: Path | None
) -> NoReturn:
    path = filter(None, (str(Path(__file__).with_name("startup")), environment.get("PYTHONPATH")))
    environment = environment | {
        "PYTHONPATH": os.pathsep.join(path),
        "ATTNREWRITE_RUN_MAIN": "1",
        OPTIONS: json.dumps({name: value for name, value in options.items() if value}),
    }
    if report:
        environment |= _fresh_report(report.absolute())
    command = [sys.executable, *arguments]
    if os.name == "nt":  # whose `exec` does not wait
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _fresh_report(path: Path) -> dict[str, str]:
    """The variables that send the report there."""
    from ..report.file_names import OWNERS, claim, remove_earlier_file

    try:
        remove_earlier_file(path)
    except OSError as error:
        raise Failure(
            f"cannot remove the earlier report {error.filename}: {error.strerror}; choose another name"
        ) from error
    if os.name != "nt":  # elsewhere the script keeps this process's id
        claim(path)
    return {"ATTNREWRITE_REPORT": str(path), OWNERS: os.environ.get(OWNERS, "")}
