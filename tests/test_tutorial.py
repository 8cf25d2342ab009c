"""Follows `docs/tutorial.md` in an empty folder, from its first step on.

`python -m tests.test_tutorial` does the same, and writes what each command prints into the page.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from attnrewrite import Report

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "tutorial.md"
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Step(NamedTuple):
    printed: str
    shown: re.Match  # the block that follows the command
    report: Report


def run(command, folder):
    report_file = folder / "report.json"
    report_file.unlink(missing_ok=True)
    environment = os.environ | {
        "PATH": os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"])),
        "PYTHONPATH": str(ROOT),
        "PYTHONIOENCODING": "utf-8",
        "OMP_NUM_THREADS": "1",
        "COLUMNS": "110",
        "ATTNREWRITE_REPORT": str(report_file),
    }
    done = subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    printed = "".join(f"{line.rstrip()}\n" for line in done.stdout.replace(f"{folder}/", "").splitlines())
    return printed, Report.from_json(report_file.read_text()) if report_file.exists() else Report()


def apply_diff(diff, path):
    before, after = ("".join(x[1:] for x in diff.splitlines(keepends=True) if x[0] != other) for other in "+-")
    assert path.read_text().count(before) == 1
    path.write_text(path.read_text().replace(before, after))


def follow(text, folder):
    """A `python` block is a file that its first line names, a `diff` edits the model, and an `sh` block is run."""
    steps, blocks = [], BLOCK.finditer(text, text.index("\n## 1. "))
    for block in blocks:
        kind, body = block.groups()
        if kind == "python":
            (folder / body.splitlines()[0].removeprefix("# ")).write_text(body)
        elif kind == "diff":
            apply_diff(body, folder / "model.py")
        else:
            shown = next(blocks)
            assert (kind, shown[1]) == ("sh", "text")
            printed, report = run(body, folder)
            steps.append(Step(printed, shown, report))
    return steps


def facts(output):
    """What the tutorial's prose relies on, whatever the wording around it."""
    return set(re.findall(r"model\.py:\d+|\b\d of \d\b|\bcpp\b|left alone|the results match", output))


def milliseconds(step):
    return int(re.search(r"(\d+) ms", step.printed)[1])


def test_the_tutorial(tmp_path):
    slow, missed, fixed, fast = steps = follow(PAGE.read_text(encoding="utf-8"), tmp_path.resolve())
    local = [("cpp", "causal window of 128")] * 3

    assert [(site.kernel, site.mask) for site in missed.report.sites if site.rewritten] == local
    (site,) = [site for site in missed.report.sites if site.missed]
    assert site.module == "overall" and "weights" in site.reason
    for step in (fixed, fast):
        assert [site.rewritten for site in step.report.sites] == [True] * 4  # the last one's kernel varies by processor

    assert {"3 of 4", "left alone"} <= facts(missed.printed)
    assert {"4 of 4", "the results match"} <= facts(fast.printed)
    assert milliseconds(fast) < milliseconds(slow)
    for step in steps:
        assert facts(step.shown[2]) == facts(step.printed), "run `python -m tests.test_tutorial` to refresh the page"


def refresh():
    text = PAGE.read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        for step in reversed(follow(text, Path(folder).resolve())):
            text = text[: step.shown.start(2)] + step.printed + text[step.shown.end(2) :]
    PAGE.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    refresh()
