"""A `torch.compile` backend that turns plain attention code into fused kernels."""

import sys as _sys
from pathlib import Path as _Path

__all__ = ["Report", "Site", "explain", "functional", "package", "record", "rewrite"]
__version__ = "0.1.0"


def _is_the_command() -> bool:
    """Whether this import only starts the command line, whose help should not wait for torch."""
    arguments = getattr(_sys, "argv", None) or [""]
    program = _sys.orig_argv[-len(arguments)].removeprefix("-m") if arguments[0] == "-m" else arguments[0]
    return _Path(program).name in (__name__, f"{__name__}.exe") and "torch" not in _sys.modules


if not _is_the_command():  # which imports them when a command runs
    from .api import Report, Site, explain, functional, package, record, rewrite
