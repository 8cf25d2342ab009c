"""What each command does."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import click
import torch
from rich.console import Console
from torch.export import ExportedProgram

from ..compile.backend import explain_with
from ..compile.fused_calls import find_fused_calls, other_than
from ..files import write_text
from ..offline.archive import programs
from ..offline.archive.container import BadFile, first_line
from ..offline.packages import package
from ..offline.programs import rewrite as rewrite_program
from ..planning.options import kernel_names, parse_offline_options
from ..report import Report, record, save, start_logging
from ..report.table import plain
from . import comparison, diagnosis, models, published
from .failure import Failure
from .requests import Request
from .selftest.report import try_kernels

STOP_SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextlib.contextmanager
def _step(doing: str, complaint: str) -> Iterator[None]:
    """Shows progress on a terminal, and turns any error into one line."""
    console = Console(stderr=True)
    try:
        with console.status(plain(doing)) if console.is_terminal else contextlib.nullcontext():
            yield
    except Failure:
        raise
    except BadFile as error:
        raise Failure(f"{complaint} {error}") from error
    except (Exception, SystemExit) as error:  # a factory that exits must not look like success
        if os.environ.get("ATTNREWRITE_LOG", "").lower() == "debug":
            raise
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {first_line(error)}"
        raise Failure(f"{complaint} failed while {doing} ({cause}); ATTNREWRITE_LOG=debug shows where") from error


@contextlib.contextmanager
def _writing(path: Path, doing: str = "writing") -> Iterator[None]:
    """A signal becomes an error like any other, so that the unfinished file is removed."""

    def interrupt(number: int, frame: object) -> None:
        for each in before:
            signal.signal(each, signal.SIG_IGN)  # a second one must not cut the cleanup short
        raise OSError(None, f"stopped by {signal.Signals(number).name}")

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {x: handler for x in numbers if (handler := signal.getsignal(x)) not in (signal.SIG_IGN, None)}
    with _step(doing, str(path)):
        try:
            for number in before:
                signal.signal(number, interrupt)
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _options(planning: dict[str, Any]) -> dict[str, Any]:
    if planning["portable"] and (planning["kernel"] or planning["exclude"]):
        raise Failure("a portable file has no choice of kernels; leave out --kernel and --exclude")
    return check_kernels(planning)


def check_kernels(given: dict[str, Any]) -> dict[str, Any]:
    options = {name: given[name] for name in ("kernel", "exclude", "force")}
    try:
        start_logging()
        parse_offline_options(options)
    except ValueError as error:
        raise Failure(str(error)) from error
    return options


def _load(path: Path, trust: bool) -> programs.Archive:
    with _step("loading", str(path)):
        return programs.load(path, trust)


def _rewrite(path: Path, trust: bool, planning: dict[str, Any]) -> tuple[programs.Archive, Report]:
    options, archive = _options(planning), _load(path, trust)
    with _step("rewriting", str(path)), record() as report:
        program = rewrite_program(
            archive.program, target=planning["target"], portable=planning["portable"], options=options
        )
    report.fused += other_than(report.sites, find_fused_calls(archive.program.graph_module))
    return replace(archive, program=program), report


def _package(source: Path, output: Path, trust: bool, planning: dict[str, Any]) -> Report:
    options, archive = _options(planning), _load(source, trust)
    with _writing(output, "compiling"), record() as report:
        package(archive.program, output, target=planning["target"], options=options)
    return report


def rewrite(
    source: Path, output: Path, report_file: Path | None, compiles: bool, trust: bool, planning: dict[str, Any]
) -> None:
    if compiles:
        report = _package(source, output, trust, planning)
    else:
        archive, report = _rewrite(source, trust, planning)
        with _writing(output):
            programs.save(archive, output)
    if report_file:
        with _writing(report_file):
            save(report, report_file)
    Console().print(report, plain(f"wrote {output}"))


def explain_file(source: Path, trust: bool, planning: dict[str, Any]) -> Report:
    return _rewrite(source, trust, planning)[1]


def explain_code(source: str, request: Request, planning: dict[str, Any]) -> Report:
    def make() -> models.Call:
        module, _, name = source.partition(":")
        sys.path.insert(0, os.getcwd())
        with _step("importing", source):
            maker: Any = reduce(getattr, name.split("."), importlib.import_module(module))
        with _step("making the model", source):
            published.register_our_attention(request.settings)
            return models.from_code(source, maker, request)

    return _explain(source, make, planning)


def explain_published(source: str, request: Request, planning: dict[str, Any]) -> Report:
    def make() -> models.Call:
        with _step("making the model", source):
            published.register_our_attention(request.settings)
            return models.prepared(*published.build(source, request), request)

    return _explain(source, make, planning)


def _explain(source: str, make: Callable[[], models.Call], planning: dict[str, Any]) -> Report:
    options = _options(planning) | {"measure": planning["measure"]}
    if planning["target"] or planning["portable"]:
        raise Failure("--target and --portable are for .pt2 files; any other model is planned for its own device")
    with contextlib.redirect_stdout(sys.stderr):  # which may carry JSON
        call = make()
        with _step("running the model", source), torch.set_grad_enabled(call.may_train):
            return explain_with(options, call.model, call.args, call.kwargs)


def present(report: Report, as_json: Path | None, html: Path | None) -> None:
    for path, form in ((as_json, report.to_json), (html, report.to_html)):
        if str(path) == "-":
            with _step("writing", "the standard output"):
                click.echo(form())
        elif path:
            with _writing(path):
                write_text(path, form())
    if "-" not in (str(as_json), str(html)):
        Console().print(report)


def verify(original: Path, rewritten: Path, device: str | None, tolerance: float | None, trust: bool) -> bool:
    loaded: list[ExportedProgram] = [_load(path, trust).program for path in (original, rewritten)]
    if not (inputs := loaded[0].example_inputs):
        raise Failure(f"{original} holds no example inputs; export it again, and leave them in")
    runs = []
    for path, program in zip((original, rewritten), loaded, strict=True):
        with _step(f"running on {device}" if device else "running", str(path)):
            runs.append(comparison.measure(program, inputs, device))
    table, agree = comparison.compare(runs[0], runs[1], tolerance)
    Console().print(table)
    return agree


def doctor() -> None:
    with _step("trying the kernels", "doctor"):
        findings = diagnosis.diagnose()
    Console().print(findings)


def doctor_test(kernels: tuple[str, ...]) -> bool:
    try:
        kernel_names("--kernel", kernels)
    except ValueError as error:
        raise Failure(str(error)) from error
    return try_kernels(kernels, click.echo)
