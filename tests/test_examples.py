import json
import re
from pathlib import Path

import pytest

from benchmarks import attention
from examples import demo


def test_demo(capsys):
    demo.main(length=512)
    assert "2 of 2 attention sites rewritten" in capsys.readouterr().out


@pytest.mark.pretrained
def test_pretrained_gpt2():
    transformers = pytest.importorskip("transformers")
    from examples import pretrained_gpt2

    try:
        transformers.AutoConfig.from_pretrained(pretrained_gpt2.NAME)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    report, error = pretrained_gpt2.main()
    assert [site.rewritten for site in report.sites] == [True] * 12
    assert error < 1e-5


def test_the_benchmark_runs_and_checks_answers(tmp_path):
    assert attention.main(["--length", "128", "--only", "dense", "--inference", "--json", str(tmp_path / "rows")]) == 0
    (row,) = json.loads((tmp_path / "rows").read_text())
    assert {"eager", "inductor", "flash", "attnrewrite"} <= set(row["ms"])


def test_the_readme(capsys):
    (snippet,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)
    exec(snippet, {"__name__": "readme"})
    assert "rewritten to sdpa [mask: causal]" in capsys.readouterr().out
