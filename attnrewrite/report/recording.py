"""Carries what is found to the log, to the report file, and to every open `record()`."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache, partial
from typing import Any

from .callers import current_caller
from .entries import FusedCall, Precision, Unseen
from .environment import REPORT, edit_file, log
from .records import Report
from .sites import Site

_open: dict[int, tuple[Report, dict[Hashable, Report]]] = {}  # with the findings that each has taken
_lock = threading.Lock()


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Collects each graph that is rewritten or run meanwhile, and each direct call, once and in any thread."""
    report = Report(graphs=0)
    _open[id(report)] = report, {}
    try:
        yield report
    finally:
        del _open[id(report)]


def is_recording() -> bool:
    return bool(_open)


def publish(findings: Report) -> None:
    """Those of one graph."""
    findings.graphs = 1
    _log(findings)
    edit_file(partial(_extend, findings=findings))
    _hand_over(id(findings), findings)


def reporting(compiled: Callable[..., Any], findings: Report) -> Callable[..., Any]:
    """For the calls that Dynamo serves from its cache."""

    def run(*args: Any) -> Any:
        if _open:
            _hand_over(id(findings), findings)
        return compiled(*args)

    return run


def amend(findings: Report, more: Report) -> None:
    """Adds to a graph's findings once they are published."""
    _log(more)
    _edit(findings, partial(_extend, findings=more))


def correct(findings: Report, old: Site, new: Site) -> None:
    """Replaces a site among a graph's findings once they are published."""

    def swap(report: Report) -> None:
        report.sites[:] = [new if site is old else site for site in report.sites]

    log.info("%s", new)
    _edit(findings, swap)


def note_direct_call(kernel: str) -> None:
    """For a call of our own functions that has just run outside any graph."""
    if _open or os.environ.get(REPORT):
        source, call, _ = current_caller()
        if source and call:
            note(FusedCall(source, call, kernel))


def note(finding: FusedCall | Unseen | Precision | str) -> None:
    """Of code outside any graph, which may run any number of times. A string is a warning."""
    _hand_over(finding, _as_report(finding, os.environ.get(REPORT)))


@lru_cache(maxsize=4096)
def _as_report(finding: FusedCall | Unseen | Precision | str, file: str | None) -> Report:
    """The log and each file get a finding only the first time."""
    if isinstance(finding, str):
        findings = Report(warnings=[finding])
    elif isinstance(finding, Precision):
        findings = Report(precisions=[finding])
    else:
        findings = Report(fused=[finding]) if isinstance(finding, FusedCall) else Report(unseen=[finding])
    _log(findings)
    edit_file(partial(_extend, findings=findings))
    return findings


def _log(findings: Report) -> None:
    for entry in (*findings.sites, *findings.fused, *findings.unseen, *findings.timings, *findings.precisions):
        log.info("%s", entry)
    for warning in findings.warnings:
        log.warning("%s", warning)


def _hand_over(key: Hashable, findings: Report) -> None:
    for report, taken in list(_open.values()):
        with _lock:
            if key not in taken:
                taken[key] = findings
                _extend(report, findings)


def _edit(findings: Report, edit: Callable[[Report], None]) -> None:
    with _lock:
        for report in (findings, *(report for report, taken in list(_open.values()) if id(findings) in taken)):
            edit(report)
    edit_file(edit)


def _extend(report: Report, findings: Report) -> None:
    report.sites += findings.sites
    report.fused += findings.fused
    report.timings += findings.timings
    report.precisions += findings.precisions
    report.warnings.extend(x for x in findings.warnings if x not in report.warnings)
    report.unseen.extend(x for x in findings.unseen if x not in report.unseen)
    report.graphs = (report.graphs or 0) + (findings.graphs or 0)
