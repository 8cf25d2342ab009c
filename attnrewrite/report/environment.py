"""The log and the report file that environment variables switch on."""

from __future__ import annotations

import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path

from ..files import write_text
from .file_names import claim
from .records import Report

log = logging.getLogger("attnrewrite")
LOG, REPORT = "ATTNREWRITE_LOG", "ATTNREWRITE_REPORT"
LEVELS = {"1": logging.INFO, "info": logging.INFO, "debug": logging.DEBUG}
_reports: dict[Path, Report] = {}
_lock = threading.Lock()


def save(report: Report, path: str | os.PathLike[str]) -> None:
    """As HTML, text or JSON, by the suffix."""
    forms = {".html": Report.to_html, ".htm": Report.to_html, ".txt": Report.__str__}
    write_text(path, forms.get(Path(path).suffix.lower(), Report.to_json)(report).rstrip() + "\n")


def start_logging() -> None:
    if (level := os.environ.get(LOG, "").strip().lower()) in ("", "0"):
        return
    if level not in LEVELS:
        raise ValueError(f"{LOG} must be 0, 1, info or debug, not {os.environ[LOG]!r}")
    log.setLevel(LEVELS[level])
    if not log.hasHandlers():
        handler, rank = logging.StreamHandler(), _rank()
        handler.setFormatter(logging.Formatter(f"attnrewrite{'' if rank is None else f' rank {rank}'}: %(message)s"))
        log.addHandler(handler)


def edit_file(edit: Callable[[Report], None]) -> None:
    """The file is written after each graph, so it is there even if the job dies. A failure does not end the job."""
    if not (name := os.environ.get(REPORT)):
        return
    try:
        with _lock:
            path = claim(Path(name).expanduser().absolute(), _rank())
            report = _reports.setdefault(path, Report())
            edit(report)
            path.parent.mkdir(parents=True, exist_ok=True)
            save(report, path)
    except (OSError, ValueError) as error:
        warnings.warn(f"attnrewrite cannot write {REPORT}={name}: {error}", stacklevel=1)


def _rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    return int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else None
