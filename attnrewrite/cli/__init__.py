"""The command line. Its arguments are read without torch; `commands.py` does the work."""

from __future__ import annotations

import itertools
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from .. import __version__
from ..offline.archive.container import BadFile, check_head
from . import launching
from .failure import Failure
from .requests import Request

FILE = click.Path(path_type=Path, readable=False)
MODEL_FILES = ".pt2", ".pt", ".pth", ".py", ".bin", ".ckpt", ".onnx", ".safetensors", ".zip"
WORDS = "attnrewrite.words"  # the arguments of a command, in the order given


def _commands(*inputs: Path) -> ModuleType:
    for path in inputs:
        try:
            check_head(path)
        except BadFile as error:
            raise Failure(f"{path} {error}") from error
    import attnrewrite

    from .. import api
    from . import commands

    vars(attnrewrite).update({name: getattr(api, name) for name in api.__all__})  # for a factory that imports us
    return commands


def _check_outputs(outputs: list[Path | None], inputs: list[Path]) -> None:
    """Before the work, which can take minutes."""
    taken = [x.resolve() for x in inputs]
    for path in (x for x in outputs if x and str(x) != "-"):
        try:
            if path.resolve() in taken or path.is_dir():
                problem = "a folder" if path.is_dir() else "named twice"
                raise Failure(f"cannot write {path}: it is {problem}; choose another name")
            taken.append(path.resolve())
            if path.is_file() or not path.exists():
                tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            raise Failure(
                f"cannot write {path}: {error.strerror}; choose a name in a folder that exists and is writable"
            ) from error


def _check_reports(**reports: Path | None) -> None:
    """In `explain --json *.pt2`, the shell makes the first model the value of the option."""
    for option, path in reports.items():
        if path and str(path) != "-" and (path.suffix.lower() in (".pt2", ".py") or _is_binary(path)):
            raise Failure(
                f"--{option} would write the report to {path}, which may be a model; "
                "name a text file, and one model at a time"
            )


def _is_binary(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as file:
            return b"\0" in file.read(4096)
    except OSError:
        return True  # nobody can tell what would be lost


def _check_output_is_meant(source: Path, output: Path) -> None:
    """`rewrite -o *.pt2` names two models side by side."""
    words = click.get_current_context().meta[WORDS]
    side_by_side = any((Path(a), Path(b)) == (output, source) for a, b in itertools.pairwise(words))
    if side_by_side and output.resolve() != source.resolve() and _is_binary(output):
        raise Failure(f"{output} holds another model; to replace it, name the source first: {source} -o {output}")
    if output.suffix.lower() == ".py":
        raise Failure(f"{output} may be a model's source; name a .pt2 file")


def _is_code(source: str) -> bool:
    module, _, name = source.partition(":")
    return not os.path.exists(source) and all(x.isidentifier() for x in f"{module}.{name}".split("."))


def _is_published(source: str) -> bool:
    """Whether it is a folder, or has the form of an id on the Hugging Face Hub and not that of a file's name."""
    if os.path.exists(source):
        return os.path.isdir(source)
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source)) and Path(source).suffix.lower() not in MODEL_FILES


class _KeepsWords(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[WORDS] = list(args)
        return super().parse_args(ctx, args)


def _kernels(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--force", is_flag=True, help="Also rewrite where no gain is expected at the example's size."),
        click.option("--kernel", multiple=True, metavar="NAME", help="Use this kernel; repeat it to rank several."),
        click.option("--exclude", multiple=True, metavar="NAME", help="Never use this kernel."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _planning(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option(
            "--target",
            type=click.Choice(["cuda", "cpu", "npu"]),
            help="The device to plan for. It need not be here. [default: the program's]",
        ),
        click.option(
            "--portable", is_flag=True, help="Use only PyTorch's own operators, so that the file needs no attnrewrite."
        ),
    ]
    command = _kernels(command)
    for option in reversed(options):
        command = option(command)
    return command


_trust = click.option("--trust", is_flag=True, help="Load a file even if it could run code.")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="attnrewrite")
def main() -> None:
    """Fuses plain attention code in PyTorch scripts, models and exported programs, and says what it did.

    The exit status is 1 if a check fails, and 2 for bad input.
    """


@main.command(cls=_KeepsWords)
@click.argument("source", type=FILE)
@click.option("-o", "--output", type=FILE, required=True, help="The .pt2 file to write.")
@click.option("--report", type=FILE, help="Also write the report, as .json, .html or .txt.")
@_planning
@click.option(
    "--compile",
    "compiles",
    is_flag=True,
    help="With --portable, write an AOTInductor package for this machine's device. It can carry our Triton kernels.",
)
@_trust
def rewrite(source: Path, output: Path, report: Path | None, compiles: bool, trust: bool, **planning: Any) -> None:
    """Rewrite the attention in a .pt2 file."""
    if "-" in (str(output), str(report)):
        raise Failure("rewrite writes files, and not to '-'; name a file")
    if compiles and not planning["portable"]:
        raise Failure("--compile writes a package that needs no attnrewrite; add --portable")
    in_place = source.resolve() == output.resolve() and not compiles  # no program can be got back from a package
    _check_outputs([output, report], [] if in_place else [source])
    _check_reports(report=report)
    _check_output_is_meant(source, output)
    _commands(source).rewrite(source, output, report, compiles, trust, planning)


@main.command(context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as for `python -m`.")
@click.option("--report", type=FILE, help="Also write the report after each graph, as .json, .html or .txt.")
@click.option("--verify", is_flag=True, help="Check each rewritten site on its first real inputs.")
@click.option("--measure", is_flag=True, help="Time each group of sites before and after, on its first real inputs.")
@click.option("--precision", type=click.Choice(["8bit"]), help="Run inference in 8 bits where that measures well.")
@_kernels
def run(script: str, arguments: tuple[str, ...], is_module: bool, report: Path | None, **options: Any) -> None:
    """Run a script, and send its torch.compile calls through attnrewrite.

    All that follows SCRIPT is passed to it. The report goes to the standard error when the script ends, and the exit
    status is the script's.
    """
    if not is_module and not os.path.exists(script):
        raise Failure(f"{script} does not exist; check the path, or put -m before the name of a module")
    if str(report) == "-":
        raise Failure("--report writes a file, and not to '-'; name a file")
    _check_outputs([report], [Path(script)])
    _check_reports(report=report)
    environment = dict(os.environ)  # before any import changes it
    if options["kernel"] or options["exclude"]:
        _commands().check_kernels(options)
    launching.become_python(["-m" if is_module else "--", script, *arguments], environment, options, report)


@main.command()
@click.argument("source", metavar="FILE.pt2|MODEL_ID|FOLDER|MODULE:NAME", required=False)
@click.option(
    "--input",
    "inputs",
    multiple=True,
    metavar="[NAME=]SHAPE[:DTYPE]",
    help="An input of the model, such as 2x3x224x224 or input_ids=1x512; repeat it for each.",
)
@click.option(
    "--arg", "settings", multiple=True, metavar="NAME=VALUE", help="For the constructor, or the model's configuration."
)
@click.option("--device", help="Move the model and its inputs there, such as cuda.")
@click.option("--dtype", type=click.Choice(["float32", "float16", "bfloat16"]), help="Cast the model to it.")
@click.option(
    "--json", "as_json", type=FILE, is_flag=False, flag_value="-", help="Write JSON to this file, or print it."
)
@click.option("--html", type=FILE, help="Write one self-contained page.")
@click.option("--fail-on-missed", is_flag=True, help="Exit with 1 if an attention keeps its scores, or none is found.")
@click.option("--measure", is_flag=True, help="Time each group of sites before and after, without Inductor.")
@_planning
@_trust
def explain(
    source: str | None,
    inputs: tuple[str, ...],
    settings: tuple[str, ...],
    device: str | None,
    dtype: str | None,
    as_json: Path | None,
    html: Path | None,
    fail_on_missed: bool,
    trust: bool,
    **planning: Any,
) -> None:
    """Report what would be rewritten, and why.

    A model id or folder of transformers, timm or diffusers is built from its configuration, with random weights.
    MODULE:NAME is a constructor, whose model gets each --input, or a factory that returns (model, args) or
    (model, args, kwargs). The model is called once under torch.compile.
    """
    if source is None:
        if str(as_json) in ("None", "-"):
            raise click.UsageError("Name a .pt2 file, a model's id or folder, or a module:factory.")
        source, as_json = str(as_json), Path("-")  # as in `explain --json model.pt2`
    request = Request.parse(inputs, settings, device, dtype)
    _check_outputs([as_json, html], [Path(source)])
    _check_reports(json=as_json, html=html)
    if _is_code(source):
        report = (commands := _commands()).explain_code(source, request, planning)
    elif _is_published(source):
        report = (commands := _commands()).explain_published(source, request, planning)
    elif planning["measure"]:
        raise Failure(f"{source} is taken for a .pt2 file, which explain does not run; `verify` times two files")
    elif any(request):
        raise Failure(f"{source} is taken for a .pt2 file, which is fixed; leave out --input, --arg, --device, --dtype")
    else:
        report = (commands := _commands(Path(source))).explain_file(Path(source), trust, planning)
    commands.present(report, as_json, html)
    missed = report.warnings or report.unseen or any(site.missed for site in report.sites)
    if fail_on_missed and (missed or not (report.sites or report.fused)):
        raise SystemExit(1)


@main.command()
@click.argument("original", type=FILE)
@click.argument("rewritten", type=FILE)
@click.option("--device", help="Move both there first, such as cuda.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="Of the relative error. [default: 1e-3; 1e-2 in float16; 2e-2 in bfloat16]",
)
@_trust
def verify(original: Path, rewritten: Path, device: str | None, tolerance: float | None, trust: bool) -> None:
    """Compare two files in error, time and memory.

    Both run on the example inputs that ORIGINAL holds.
    """
    if not _commands(original, rewritten).verify(original, rewritten, device, tolerance, trust):
        raise SystemExit(1)


@main.command()
@click.option("--test", "tests", is_flag=True, help="Test and time each kernel that runs here, in a minute or two.")
@click.option("--kernel", multiple=True, metavar="NAME", help="With --test, only this kernel; repeat it for several.")
def doctor(tests: bool, kernel: tuple[str, ...]) -> None:
    """List devices and kernels, and how to get missing ones."""
    if kernel and not tests:
        raise Failure("--kernel chooses what is tested; add --test")
    if not tests:
        _commands().doctor()
    elif not _commands().doctor_test(kernel):
        raise SystemExit(1)
