"""The layout of the source: its rooms, who may import whom, and where private APIs of torch and Triton may be used."""

import ast
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import attnrewrite

ROOT = Path(attnrewrite.__file__).parent
MAY_IMPORT = {
    "compat": set(),
    "files": set(),
    "spec": {"compat"},
    "report": {"files"},
    "capture": {"compat", "spec"},
    "patterns": {"capture", "compat", "spec"},
    "runtime": {"compat", "files", "spec"},
    "kernels": {"compat", "files", "runtime", "spec"},
    "planning": {"capture", "compat", "kernels", "report", "runtime", "spec"},
    "functional": {"compat", "kernels", "planning", "report", "runtime", "spec"},
    "rewriting": {"capture", "compat", "kernels", "patterns", "planning", "report", "runtime", "spec"},
    "compile": {
        "capture",
        "compat",
        "files",
        "kernels",
        "patterns",
        "planning",
        "report",
        "rewriting",
        "runtime",
        "spec",
    },
    "offline": {
        "capture",
        "compat",
        "files",
        "kernels",
        "patterns",
        "planning",
        "report",
        "rewriting",
        "runtime",
        "spec",
    },
    "integrations": {"compat", "functional", "report", "spec"},
    "api": {"compile", "functional", "offline", "report"},
    "__init__": {"api"},
    "cli": {
        "__init__",
        "api",
        "compat",
        "compile",
        "files",
        "kernels",
        "offline",
        "planning",
        "report",
        "runtime",
        "spec",
    },
    "__main__": {"cli"},
}
NOT_OF_TORCH = {"_asdict", "_fields", "_make", "_replace", "_handle"}  # documented parts of NamedTuple and ctypes
NOT_OF_TORCH |= {"_flash_attn_forward", "_flash_attn_backward", "_flash_attn_fwd", "_flash_attn_bwd"}
IN_GLUON = ("skeleton",), "_reinterpret"
SOURCES = {
    path.relative_to(ROOT).with_suffix("").parts: path for path in sorted([*ROOT.rglob("*.py"), *ROOT.rglob("*.pyi")])
}


@cache
def nodes_of(module):
    return list(ast.walk(ast.parse(SOURCES[module].read_text())))


def imports_of(module):
    """Our modules that it imports anywhere, also inside functions and under `TYPE_CHECKING`."""
    for node in nodes_of(module):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*module[: -node.level], *(node.module.split(".") if node.module else ()))
            for name in (alias.name for alias in node.names):
                yield next(
                    x for x in ((*base, name), (*base, name, "__init__"), base, (*base, "__init__")) if x in SOURCES
                )
        elif isinstance(node, ast.Import | ast.ImportFrom) and module != ("cli", "__init__"):  # it fills in the package
            assert "attnrewrite" not in ast.unparse(node), f"{SOURCES[module]} must import relatively"


def test_the_root_holds_rooms_and_four_files():
    assert {x.name for x in ROOT.glob("*.py")} == {"__init__.py", "__main__.py", "api.py", "files.py"}
    assert {module[0] for module in SOURCES} == set(MAY_IMPORT)


@pytest.mark.parametrize("room", MAY_IMPORT)
def test_a_room_imports_exactly_those_in_the_table(room):
    found = {other[0] for module in SOURCES if module[0] == room for other in imports_of(module)}
    assert found - {room} == MAY_IMPORT[room]


def test_reading_files_depends_on_no_pass_or_kernel():
    archive = {module for module in SOURCES if module[:2] == ("offline", "archive")}
    assert {other[0] for module in archive for other in set(imports_of(module)) - archive} == {
        "compat",
        "files",
        "spec",
    }


def test_no_cycle_between_rooms():
    TopologicalSorter(MAY_IMPORT).prepare()  # raises, and names the cycle


def test_no_cycle_between_modules():
    TopologicalSorter({module: set(imports_of(module)) for module in SOURCES}).prepare()


def private_names(nodes):
    """The underscore names that a file imports from torch or Triton, or reads from objects that are not its own.

    A walk cannot know types, so `x._name` counts unless the file itself defines `_name`.
    """
    own = {x.name for x in nodes if isinstance(x, ast.FunctionDef)} | NOT_OF_TORCH
    own |= {
        x.attr for x in nodes if isinstance(x, ast.Attribute) and ast.unparse(x.value) in ("self", "cls", "super()")
    }
    for node in nodes:
        match node:
            case ast.Import(names=aliases):
                paths = [x.name.split(".") for x in aliases]
                names = [name for path in paths if path[0] in ("torch", "triton") for name in path]
            case ast.ImportFrom(module=str(module), level=0) if module.split(".")[0] in ("torch", "triton"):
                names = [*module.split("."), *(x.name for x in node.names)]
            case (
                ast.Attribute(value=owner, attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[owner, ast.Constant(value=str(name)), *_]
                )
            ):
                path = ast.unparse(owner)
                is_operator = path == "aten" or path.startswith("torch.ops.")
                names = [] if is_operator or (name in own and not path.startswith(("torch", "triton"))) else [name]
            case _:
                names = []
        yield from ((node.lineno, x) for x in names if x.startswith("_") and not x.endswith("__"))


def test_private_apis_are_used_only_in_compat():
    """Device code cannot import from there. Gluon's is built only with known releases, and uses one such name."""
    found = [(x, *use) for x in SOURCES if x[0] != "compat" for use in private_names(nodes_of(x))]
    assert not [f"{SOURCES[x]}:{line} {name}" for x, line, name in found if (x[-2:-1], name) != IN_GLUON]


@pytest.mark.parametrize(
    ("code", "private"),
    [
        ("import torch._dynamo", True),
        ("from torch.utils._pytree import tree_map", True),
        ("from triton.runtime import _allocation", True),
        ("torch._C.__file__", True),
        ("tensor._version", True),
        ("getattr(tensor, '_base', None)", True),
        ("self._graph._codegen", True),
        ("aten._safe_softmax.default, torch.ops.aten._softmax, torch.__version__", False),
        ("self._known, other._known, call._replace()", False),
    ],
)
def test_what_counts_as_private(code, private):
    assert bool(list(private_names(list(ast.walk(ast.parse(code)))))) == private


def test_the_public_names():
    assert attnrewrite.__all__ == ["Report", "Site", "explain", "functional", "package", "record", "rewrite"]
    calls = ["attention", "cached_hstu_attention", "hstu_attention", "neighborhood_attention", "sparse_attention"]
    assert attnrewrite.functional.__all__ == calls


def test_no_room_imports_an_integration_or_its_library():
    hosts = {"accelerate", "diffusers", "peft", "timm", "transformers"}
    assert not any("integrations" in rooms for rooms in MAY_IMPORT.values())
    for module in (x for x in SOURCES if x[0] != "integrations"):
        names = [x.module for x in nodes_of(module) if isinstance(x, ast.ImportFrom) and not x.level]
        names += [alias.name for x in nodes_of(module) if isinstance(x, ast.Import) for alias in x.names]
        assert not hosts & {name.split(".")[0] for name in names}, SOURCES[module]


def test_torch_alone_is_enough_and_no_import_is_needed(tmp_path):
    from importlib.metadata import entry_points

    if not entry_points(group="torch_dynamo_backends", name="attnrewrite"):
        pytest.skip("the package is not installed")
    script = """
import logging, sys
sys.modules.update(triton=None, click=None, rich=None)
import torch
logging.basicConfig()
logging.getLogger("attnrewrite").setLevel("INFO")
attention = torch.compile(lambda x: (x @ x.mT).softmax(-1) @ x, backend="attnrewrite", options={"compiler": "eager"})
attention(torch.randn(2, 8, 4))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "rewritten to sdpa" in done.stderr, done.stderr
