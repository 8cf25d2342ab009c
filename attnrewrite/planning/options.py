"""The options of the backend, checked before any work is done."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ..kernels import KERNELS, VARIANTS

COMPILERS = ("inductor", "aot_eager", "eager")
OFFLINE = ("kernel", "exclude", "force", "strict")
PIN = "ATTNREWRITE_KERNEL"


@dataclass(frozen=True)
class Options:
    kernel: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    compiler: str | Callable[..., Any] = "inductor"
    strict: bool = False
    force: bool = False
    verify: bool = False
    measure: bool = False
    frozen_masks: bool = False
    precision: str | None = None
    tunes: bool = False  # follows from the mode, or from Inductor's option `max_autotune`
    inductor: Mapping[str, Any] = field(default_factory=dict)  # whatever is not ours
    pinned_by: str = "the option `kernel`"

    @property
    def insists(self) -> bool:
        """Under `force` or a pin, a site is rewritten whether or not that is expected to gain."""
        return self.force or bool(self.kernel)


NAMES = tuple(x.name for x in fields(Options) if x.name not in ("tunes", "inductor", "pinned_by"))


def parse_options(given: Mapping[str, Any], inductor_names: Callable[[], Iterable[str]], pins: bool = True) -> Options:
    ours = {name: value for name, value in given.items() if name in NAMES}
    theirs = {name: value for name, value in given.items() if name not in NAMES}
    known = set(inductor_names()) if theirs else set()
    for name in theirs:
        if str(name).replace("-", "_") not in known:
            close = difflib.get_close_matches(str(name), [*NAMES, *known], n=1)
            raise ValueError(
                f"unknown option {name!r}{f' (did you mean {close[0]!r}?)' if close else ''}; the valid ones are "
                f"{', '.join(NAMES)}, and Inductor's own, which torch._inductor.list_options() lists"
            )
    for name in ("kernel", "exclude"):
        ours[name] = kernel_names(f"the option {name!r}", ours.get(name))
    if pins and not ours["kernel"] and (pinned := pinned_kernels()):
        ours |= {"kernel": pinned, "pinned_by": PIN}
    for name in ("strict", "force", "verify", "measure", "frozen_masks"):
        if not isinstance(ours.get(name, False), bool):
            raise TypeError(f"the option {name!r} must be True or False, not {ours[name]!r}")
    check_precision("the option 'precision'", ours.get("precision"))
    options = Options(**ours, inductor=theirs)
    if not callable(options.compiler) and options.compiler not in COMPILERS:
        raise ValueError(
            f"unknown compiler {options.compiler!r}; the valid ones are {', '.join(COMPILERS)}, or a callable"
        )
    if options.kernel and set(options.kernel) <= set(options.exclude):
        raise ValueError(f"every kernel in {options.pinned_by} is also in 'exclude': {', '.join(options.kernel)}")
    if theirs and options.compiler != "inductor":
        raise ValueError(f"{', '.join(theirs)} is for Inductor, but the option 'compiler' names another compiler")
    return options


def parse_offline_options(given: Mapping[str, Any]) -> Options:
    """The environment's pin counts where the program runs, and is not stored."""
    if unknown := [name for name in given if name not in OFFLINE]:
        raise ValueError(f"unknown option {unknown[0]!r}; for rewrite() the valid ones are {', '.join(OFFLINE)}")
    return parse_options(given, tuple, pins=False)


def check_precision(name: str, precision: Any) -> None:
    if precision is not None and not (isinstance(precision, str) and precision == "8bit"):
        raise ValueError(f"{name} must be '8bit' or None, not {precision!r}")


def pinned_kernels() -> tuple[str, ...]:
    return kernel_names(PIN, os.environ.get(PIN, "").lower().replace(",", " ").split())


def kernel_names(source: str, value: Any) -> tuple[str, ...]:
    names = () if value is None else (value,) if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset):
        raise TypeError(f"{source} must be a kernel's name or a list of names, not {value!r}")
    for name in names:
        if not isinstance(name, str) or name not in KERNELS + VARIANTS:
            raise ValueError(f"unknown kernel {name!r} in {source}; the valid ones are {', '.join(KERNELS + VARIANTS)}")
    return tuple(names)
