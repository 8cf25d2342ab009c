"""What a user installs works away from the checkout."""

import shutil
import subprocess

import pytest

from tests.production.programs import ROOT, python

OFFLINE = "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"
SCRIPT = """
import importlib.metadata, sys, torch

def attention(x):
    return (x @ x.mT).tanh().softmax(-1) @ x

x = torch.randn(2, 2, 24, 16)
options = {"compiler": "eager", "kernel": "cpp", "strict": True}
assert "attnrewrite" not in sys.modules
torch.testing.assert_close(torch.compile(attention, backend="attnrewrite", options=options)(x), attention(x))
assert sys.modules["attnrewrite.kernels.cpp.run"]._formulas.cache_info().currsize == 1
(entry,) = importlib.metadata.entry_points(group="torch_dynamo_backends", name="attnrewrite")
print(entry.dist.locate_file("attnrewrite").resolve(), sys.modules["attnrewrite"].__path__[0], sep="\\n")
"""


def check_install(source, folder):
    python("-m", "pip", "install", *OFFLINE, "--no-compile", "--target", folder / "site", source, folder=folder)
    package = folder / "site" / "attnrewrite"
    assert python("-c", SCRIPT, folder=package.parent).splitlines() == [str(package)] * 2
    assert {x.name for x in package.parent.iterdir() if x.suffix != ".dist-info"} == {"attnrewrite", "bin"}
    assert (package / "py.typed").exists() and (package / "report/page.css").exists()
    return package


def sources(package):
    return {x.relative_to(package) for x in package.rglob("*") if x.suffix in (".py", ".h", ".cpp")}


def test_a_wheel(tmp_path):
    copy = tmp_path / "copy"
    for name in ("attnrewrite", "benchmarks", "examples"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    python("-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, copy, folder=tmp_path)
    (wheel,) = tmp_path.glob("attnrewrite-*-py3-none-any.whl")
    assert sources(check_install(wheel, tmp_path)) == sources(ROOT / "attnrewrite")


def test_a_git_url(tmp_path):
    """pip builds in a clone of its own."""
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("needs a git repository")
    listed = subprocess.check_output(["git", "ls-tree", "-r", "--name-only", "HEAD:attnrewrite"], cwd=ROOT, text=True)
    committed = {x for x in listed.splitlines() if x.endswith((".py", ".h", ".cpp"))}
    assert set(map(str, sources(check_install(f"git+{ROOT.as_uri()}", tmp_path)))) == committed
