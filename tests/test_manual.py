"""The manual names what the code has, and its links lead somewhere."""

import ast
import inspect
import re
from operator import attrgetter
from pathlib import Path

import click
import pytest

import attnrewrite
from attnrewrite import functional
from attnrewrite.cli import main
from attnrewrite.kernels import KERNELS, VARIANTS
from attnrewrite.planning import options

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [*ROOT.glob("*.md"), *sorted(DOCS.rglob("*.md"))]


def read(page):
    return (DOCS / page).read_text(encoding="utf-8")


def section(page, heading):
    return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", read(page), re.DOTALL | re.MULTILINE)[1]


def names_in_first_column(text):
    return [name for cell in re.findall(r"^\| (.*?) \|", text, re.MULTILINE) for name in re.findall(r"`(.*?)`", cell)]


def signatures_shown(page):
    text = "".join(re.findall(r"```text\n(.*?)```", read(page), re.DOTALL))
    found = re.findall(r"^([\w.]+)\((.*?)\)$", text, re.DOTALL | re.MULTILINE)
    return {name: f"({ast.unparse(ast.parse(f'def f({arguments}): ...').body[0].args)})" for name, arguments in found}


def signature(function):
    full = inspect.signature(function)
    return str(inspect.Signature([x.replace(annotation=x.empty) for x in full.parameters.values()]))


def test_the_signatures_of_the_functions():
    functions = [name for name in attnrewrite.__all__ if inspect.isfunction(getattr(attnrewrite, name))]
    methods = [f"Report.{name}" for name, _ in inspect.getmembers(attnrewrite.Report, callable) if name[0] != "_"]
    real = {f"attnrewrite.{name}": signature(attrgetter(name)(attnrewrite)) for name in functions + methods}
    assert signatures_shown("api.md") == real


def test_the_signatures_of_the_direct_calls():
    modules = functional, functional.flash_attn, functional.natten, functional.xformers
    real = {name: signature(getattr(module, name)) for module in modules for name in module.__all__}
    shown = signatures_shown("functional.md")
    assert shown | dict.fromkeys(["na1d", "na3d"], shown["na2d"]) == real


def test_the_options_and_their_defaults():
    rows = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", section("api.md", "Options"), re.MULTILINE)
    shown = {name: ast.literal_eval(default) for name, default in rows}
    assert set(shown) == set(options.NAMES)
    assert options.parse_options(shown, tuple, pins=False) == options.Options()


def test_the_names_of_the_kernels():
    assert sorted(names_in_first_column(section("kernels.md", "Kernels"))) == sorted(KERNELS)
    assert sorted(names_in_first_column(section("kernels.md", "Pinning one"))) == sorted(VARIANTS)


def flags_of(command):
    return {flag for x in main.commands[command].params if isinstance(x, click.Option) for flag in x.opts}


def test_every_command_and_flag_is_in_the_manual():
    assert {x.split()[1] for x in names_in_first_column(section("api.md", "Commands"))} == set(main.commands)
    shown = {flag for page in DOCS.glob("*.md") for flag in re.findall(r"[` ](--?[a-z][a-z-]*)", read(page))}
    assert {flag for command in main.commands for flag in flags_of(command)} - shown == {"--output"}  # shown as -o


@pytest.mark.parametrize("command", ["run", "explain"])
def test_the_flags_in_the_reference_exist(command):
    shown = set(re.findall(r"`(--?[a-z][a-z-]*)", section("api.md", f"`{command}`")))
    assert shown and shown <= flags_of(command)


def prose(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_links():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert not broken
