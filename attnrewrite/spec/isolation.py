"""Computes on real tensors even while the caller traces, captures a CUDA graph or has autograd off."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def isolated(fn: Callable[P, R]) -> Callable[P, R]:
    """Runs each call in a new thread. Fake modes, tracers, autocast and a CUDA graph's memory pool stay behind."""

    @wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(fn, *args, **kwargs).result()

    return call
