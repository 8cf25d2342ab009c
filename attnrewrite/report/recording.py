"""Carries what the pass found in a graph to the log, to the report file, and to every open `record()`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .environment import add_to_file, extend, log
from .records import Report

_open: dict[int, tuple[Report, dict[int, Report]]] = {}  # with the findings that each has taken
_lock = threading.Lock()


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Collects the sites of every graph that is rewritten or run meanwhile, in any thread. Each graph counts once."""
    report = Report()
    _open[id(report)] = report, {}
    try:
        yield report
    finally:
        del _open[id(report)]


def publish(findings: Report) -> None:
    for site in findings.sites:
        log.info("%s", site)
    for warning in findings.warnings:
        log.warning("%s", warning)
    add_to_file(findings)
    _hand_over(findings)


def reporting(compiled: Callable[..., Any], findings: Report) -> Callable[..., Any]:
    """For the calls that Dynamo serves from its cache."""
    if not findings.sites and not findings.warnings:
        return compiled

    def run(*args: Any) -> Any:
        if _open:
            _hand_over(findings)
        return compiled(*args)

    return run


def _hand_over(findings: Report) -> None:
    for report, taken in list(_open.values()):
        with _lock:
            if id(findings) not in taken:
                taken[id(findings)] = findings
                extend(report, findings)
