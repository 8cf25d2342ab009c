"""Computes on real tensors even while the caller traces, captures a CUDA graph or has autograd off."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial, wraps
from threading import Thread
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def isolated(fn: Callable[P, R]) -> Callable[P, R]:
    """Runs each call in a new thread. Fake modes, tracers, autocast and a CUDA graph's memory pool stay behind."""

    @wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return in_threads([partial(fn, *args, **kwargs)])[0]

    return call


def in_threads(jobs: Iterable[Callable[[], R]]) -> list[R]:
    """A `ThreadPoolExecutor` refuses work once the main thread has ended, while a server's threads may go on."""

    def run(job: Callable[[], R], outcome: Future[R]) -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)

    outcomes = [(job, Future[R]()) for job in jobs]
    for pair in outcomes:
        Thread(target=run, args=pair).start()
    return [outcome.result() for _, outcome in outcomes]
