import ast
import subprocess
import sys
from pathlib import Path

import pytest

import attnrewrite

ROOT = Path(attnrewrite.__file__).parent
MAY_IMPORT = {
    "spec": set(),
    "report": {"files"},
    "capture": {"spec", "compat"},
    "patterns": {"spec", "capture", "compat"},
    "kernels": {"spec", "compat", "files", "runtime"},
    "functional": {"spec", "kernels", "planning", "runtime", "compat"},
    "archive": {"spec", "files"},
}


def imported_parts(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [*package[: len(package) - node.level + 1], *(node.module.split(".") if node.module else [])]
            yield from base[:1] or [alias.name for alias in node.names]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            assert "attnrewrite" not in ast.unparse(node), f"{path} must import relatively"


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_layers(part):
    found = {name for path in (ROOT / part).rglob("*.py") for name in imported_parts(path)}
    assert found - {part} == MAY_IMPORT[part]


def test_the_public_names():
    assert attnrewrite.__all__ == ["Report", "Site", "explain", "functional", "record", "rewrite"]
    calls = ["attention", "cached_hstu_attention", "hstu_attention", "neighborhood_attention", "sparse_attention"]
    assert attnrewrite.functional.__all__ == calls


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
