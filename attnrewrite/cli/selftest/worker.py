"""Runs the cases in another process. A kernel may crash it, hang, or leave its GPU unusable; a new one then goes on."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from .cases import Case, Outcome

PATIENCE = 300  # seconds for one case, with the build of its kernels
Run = Callable[[Case], Outcome | None]


def outcomes(run: Run, cases: Iterable[Case]) -> Iterator[tuple[Case, Outcome | None]]:
    pending, context = list(cases), multiprocessing.get_context("spawn")
    while pending:
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=_work, args=(run, pending, writer))
        process.start()
        writer.close()
        try:
            while pending:
                yield pending.pop(0), (outcome := _receive(reader, process))
                if outcome and outcome.verdict == "FAILED":
                    break
        finally:
            process.join(0 if pending else 10)
            process.kill()
            process.join()
            reader.close()


def _receive(reader: Connection, process: Any) -> Outcome | None:
    try:
        return reader.recv() if reader.poll(PATIENCE) else Outcome("FAILED", f"no result in {PATIENCE} s")
    except EOFError:
        process.join(PATIENCE)
        return Outcome("FAILED", f"the process ended with status {process.exitcode}")


def _work(run: Run, cases: list[Case], writer: Connection) -> None:
    for case in cases:
        writer.send(outcome := run(case))
        if outcome and outcome.verdict == "FAILED":
            return
