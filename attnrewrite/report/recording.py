"""Carries sites from the backend to the log and to every open `record()`."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from .records import Report, Site

log = logging.getLogger("attnrewrite")
_open: dict[int, Report] = {}


@contextlib.contextmanager
def record() -> Iterator[Report]:
    """Collects the sites of every graph that is compiled meanwhile, in any thread."""
    report = Report()
    _open[id(report)] = report
    try:
        yield report
    finally:
        del _open[id(report)]


def publish(sites: list[Site]) -> None:
    for site in sites:
        log.info("%s", site)
    for report in list(_open.values()):
        report.sites.extend(sites)
