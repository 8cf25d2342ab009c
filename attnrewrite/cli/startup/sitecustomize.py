"""Python runs this first in every process under `attnrewrite run`. It wraps `torch.compile` once torch is imported.

It imports neither torch nor attnrewrite, as a script may set variables that they read when they are imported.
"""

from __future__ import annotations

import atexit
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

HERE = os.path.dirname(__file__)
PACKAGE = os.path.dirname(os.path.dirname(HERE))
API, ROUTING, SUMMARY = "attnrewrite.api", "attnrewrite.cli.routing", "attnrewrite.cli.summary"


class Finder:
    """Also finds the copy of attnrewrite that started the script, which need not be installed."""

    asking_others = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "attnrewrite":
            return PathFinder.find_spec(name, [os.path.dirname(PACKAGE)])
        if name == API and (ours := PathFinder.find_spec(name, path)):
            loader: Any = ours.loader
            loader.exec_module = functools.partial(load_api, loader.exec_module)
            return ours
        if name != "torch" or self.asking_others:
            return None
        self.asking_others = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.asking_others = False
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(load_torch, spec.loader.exec_module)
        return spec


def load_api(execute: Callable[[ModuleType], None], api: ModuleType) -> None:
    """Direct calls need no `torch.compile`, so the report starts as soon as attnrewrite is imported."""
    execute(api)
    importlib.import_module(SUMMARY).start()


def load_torch(execute: Callable[[ModuleType], None], torch: Any) -> None:
    execute(torch)
    original = torch.compile

    @functools.wraps(original)
    def compile(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and is_the_scripts(inspect.currentframe()):
            kwargs = importlib.import_module(ROUTING).route(kwargs)
        return original(*args, **kwargs)

    torch.compile = compile


def is_the_scripts(call: Any) -> bool:
    """torch and our kernels compile for their own ends, except in `Module.compile`."""
    caller = call.f_back.f_globals.get("__name__", "") if call.f_back else ""
    return caller == "torch.nn.modules.module" or caller.partition(".")[0] not in ("torch", "attnrewrite")


def say_if_unused(process: int) -> None:
    if os.getpid() == process and not (SUMMARY in sys.modules and sys.modules[SUMMARY].has_news()):
        print(
            "attnrewrite: the main process never called torch.compile, so nothing was rewritten in it", file=sys.stderr
        )


def run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [x for x in sys.path if x != HERE]
    spec = PathFinder.find_spec(__name__)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, Finder())
    if os.environ.pop("ATTNREWRITE_RUN_MAIN", None):
        atexit.register(say_if_unused, os.getpid())
    run_the_hidden_sitecustomize()
