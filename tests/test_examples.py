import importlib
import re
from pathlib import Path

import pytest
import torch

import attnrewrite
from attnrewrite import functional
from examples import demo, hstu_ranker, mean_flow, mixed_model, sliding_window_lm, video_window
from tests.integrations.conftest import kernel_calls
from tests.production.programs import python

__all__ = ["kernel_calls"]


def test_demo(capsys):
    demo.main(length=512)
    assert "2 of 2 attention sites rewritten" in capsys.readouterr().out


def test_mixed_model(monkeypatch):
    monkeypatch.setattr(mixed_model, "LENGTH", 2048)
    model, inputs = mixed_model.make()
    sites = attnrewrite.explain(model, *inputs).sites
    assert [site.kernel for site in sites] == ["cpp"] * 6 + [None] and sites[-1].module == "pool"


def test_sliding_window_lm():
    report, losses = sliding_window_lm.main(
        length=256, window=16, steps=8, options={"compiler": "eager", "force": True}
    )
    assert [(site.rewritten, site.mask) for site in report.sites] == [(True, "causal window of 16")] * 2
    assert losses[-1] < losses[0]


def test_hstu_ranker():
    """Guessing without the history has a loss of 0.69."""
    report, losses = hstu_ranker.main(users=16, limit=48, options={"compiler": "eager", "force": True})
    (site,) = report.sites
    assert site.rewritten and "jagged" in site.mask
    assert losses[-1] < 0.3


def test_mean_flow():
    """The noise that it starts from is off by about 1."""
    report, error = mean_flow.main(tokens=24, steps=60, options={"compiler": "eager", "force": True})
    assert [site.rewritten for site in report.sites] == [True] and error < 0.5


def test_video_window():
    report, error = video_window.main(shape=(6, 9, 10), options={"compiler": "eager", "force": True})
    assert [site.mask for site in report.sites] == ["3-D neighbourhood of 3 x 7 x 7 in 6 x 9 x 10, causal on axis 0"]
    assert error < 1e-5


def test_long_sequence():
    printed = python(
        "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "-m", "examples.long_sequence"
    )
    assert "1 of 1 attention sites rewritten" in printed and "its part of the queries" in printed
    assert float(printed.split()[-1]) < 1e-5


def pretrained_example(name, *libraries):
    transformers, *_ = map(pytest.importorskip, ("transformers", *libraries))
    example = importlib.import_module(f"examples.{name}")
    try:
        transformers.AutoConfig.from_pretrained(example.NAME)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    return example


@pytest.mark.pretrained
def test_pretrained_gpt2():
    report, error = pretrained_example("pretrained_gpt2").main()
    assert [site.rewritten for site in report.sites] == [True] * 12
    assert error < 1e-5


@pytest.mark.pretrained
def test_generate(kernel_calls):
    texts, eager = pretrained_example("hf_generate").main(tokens=4)
    assert texts == eager and len(kernel_calls) == 6 * 4


@pytest.mark.pretrained
def test_trainer(kernel_calls):
    losses, eager = pretrained_example("hf_trainer", "accelerate").main(steps=2, layers=1)
    assert losses == pytest.approx(eager, rel=1e-4) and losses[1] < losses[0] and len(kernel_calls) == 2


@pytest.mark.pretrained
def test_lora(kernel_calls):
    losses, eager = pretrained_example("peft_lora", "peft").main(steps=2)
    assert losses == pytest.approx(eager, rel=1e-4) and losses[1] < losses[0] and len(kernel_calls) == 6 * 2


def test_diffusers_pipeline():
    pytest.importorskip("diffusers")
    from examples import diffusers_pipeline

    report, error = diffusers_pipeline.main(size=16, options={"compiler": "eager", "force": True})
    assert [site.rewritten for site in report.sites if site.module.endswith("attn2")] == [True] * 2
    assert error < 1e-5


def test_the_readme(capsys, tmp_path, monkeypatch):
    (snippet,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)
    (tmp_path / "readme.py").write_text(snippet)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("readme")
    assert "rewritten to cpp [mask: causal]" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("page", ["functional.md", "derivatives.md", "eight_bits.md"])
def test_the_calls_in_the_docs(page):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(snippet, names := {"torch": torch, "attnrewrite": attnrewrite, "functional": functional})
        assert names["out"].shape == names["q"].shape
