"""The report's fields, its forms, and the ways in which it is filled."""

import json
import logging
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from rich.console import Console
from torch._dynamo.utils import counters

import attnrewrite
from attnrewrite import Report, Site
from attnrewrite.report import FusedCall, Timing, Unseen
from attnrewrite.spec import algebra as al
from attnrewrite.spec.expr import KEY, QUERY, const
from attnrewrite.spec.pictures import picture_of
from tests.helpers import compiled, qkv, scores
from tests.kernels.cases import masked_by
from tests.offline.models import Model, inputs, returns_its_weights

SAMPLE = Path(__file__).parents[1] / "offline/samples/report_1.json"
causal = masked_by(lambda i, j: j <= i)


def test_the_fields_of_a_site(monkeypatch):
    monkeypatch.setattr("attnrewrite.kernels.common.processor.TINY", 0)
    first, second = attnrewrite.explain(Model().eval(), *inputs(2, 12)).sites
    assert (first.module, replace(second, module="layers.0")) == ("layers.0", first)
    assert first.code.startswith("weights = self.softmax(") and first.formula == "softmax((q . k) * 0.3536) @ v"
    assert (first.shape, first.bytes_avoided, first.missed) == ((2, 2, 12, 12), 4 * 2 * 2 * 12 * 12, False)
    assert first.picture == tuple("9" * n + "0" * (12 - n) for n in range(1, 13))
    assert first.density == pytest.approx(78 / 144, abs=1e-5) and first.density_is_bound


def test_misses():
    (site,) = attnrewrite.explain(returns_its_weights, *qkv()).sites
    assert site.missed and not site.bytes_avoided and site.advice.endswith("do not return them")
    (site,) = attnrewrite.explain(lambda *x: F.scaled_dot_product_attention(*x), *qkv(), torch.rand(24, 24) < 0.5).sites
    assert not site.rewritten and not site.missed and "force" in site.advice


@pytest.mark.parametrize(("kernel", "held"), [("cpp", 0), ("sdpa", 24 * 24), ("tiled", 4608), ("math", 4608)])
def test_what_a_kernel_builds_is_not_avoided(kernel, held):
    with attnrewrite.record() as report:
        compiled(masked_by(lambda i, j: (i - j).abs() < 5), kernel=kernel)(*qkv())
    assert [(site.rewritten, site.bytes_avoided) for site in report.sites] == [(True, 4 * (4608 - held))]


def test_a_long_mask_is_sampled_without_missing_its_dilation():
    picture = picture_of(
        al.and_(al.le(KEY, QUERY), al.eq(al.mod(al.sub(QUERY, KEY), const(4)), const(0))), 2**16, 2**16, ()
    )
    assert picture.density == pytest.approx(1 / 8, rel=0.02) and not picture.is_bound
    assert picture.rows[0][1:] == "0" * 31 and set(picture.rows[-1][:-1]) <= {"2", "3"}


def test_json_round_trips_and_the_sample_of_format_1_still_opens():
    report = attnrewrite.explain(Model().eval(), *inputs())
    assert Report.from_json(report.to_json()) == report and Report.from_json(Report().to_json()) == Report()
    stored, sample = json.loads(SAMPLE.read_text()), Report.from_json(SAMPLE.read_text())
    again = json.loads(sample.to_json())
    assert again["warnings"] == stored["warnings"] and "rewritten to sdpa" in sample.to_html()
    assert all(old.items() <= new.items() for old, new in zip(stored["sites"], again["sites"], strict=True))
    for text, why in [('{"format": 2}', "upgrade attnrewrite"), ("[", "cannot read"), ('{"format": 1}', "lacks")]:
        with pytest.raises(ValueError, match=why):
            Report.from_json(text)


@pytest.mark.parametrize(
    ("modules", "title"),
    [
        (["0", "1", "2"], "3 x model[*]"),
        (["3"], "1 x model[3]"),
        (["0.attention", "1.attention"], "2 x model[*].attention"),
        (["layers.3"], "1 x layers.3"),
        (["2d"], "1 x 2d"),
    ],
)
def test_the_wording_of_a_group(modules, title):
    report = Report([Site("a.py:1", True, "cpp", "none", "why", module=x, bytes_avoided=2**20) for x in modules])
    console = Console(width=400)
    with console.capture() as captured:
        console.print(report)
    assert f"{title} " in captured.get() and f"{title.removeprefix('1 x ')}: " in report.to_html()
    assert ["in each" in x for x in (captured.get(), report.to_html())] == [len(modules) > 1] * 2


def test_names_and_source_stay_text():
    hostile = '</code><script>alert(1)</script><img src=x onerror="a">[red]\x1b[2J'
    (site,) = attnrewrite.explain(causal, *qkv()).sites
    texts = dict.fromkeys(("kernel", "mask", "reason", "module", "code", "advice", "formula", "source"), hostile)
    report, tags, text = Report([replace(site, alternatives={hostile: hostile}, **texts)], [hostile]), [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        text.append,
    )
    parser.feed(report.to_html())
    assert "".join(text).count(hostile) == 11 and any(tag == "rect" for tag, _ in tags)
    assert not any(tag in ("script", "img", "link") or {"src", "href"} & set(attributes) for tag, attributes in tags)
    console = Console(width=400)
    with console.capture() as captured:
        console.print(report)
    assert "[red]?[2J" in captured.get() and "\x1b[2J" not in captured.get()


def test_the_entries_beside_the_sites_stay_text():
    hostile = "<script>alert(1)</script>[red]\x1b[2J"
    timing = Timing(hostile, hostile, 1, None, hostile, hostile, False, 2.0, 1.0)
    report = Report(fused=[FusedCall(hostile, hostile)], unseen=[Unseen(hostile, "sparse", hostile)], timings=[timing])
    assert "<script" not in report.to_html() and report.to_html().count("&lt;script&gt;") == 8
    console = Console(width=400)
    with console.capture() as captured:
        console.print(report)
    assert captured.get().count("[red]?[2J") == 8


def test_it_is_filled_when_caches_hit():
    fn, args, reports = compiled(causal, compiler="inductor"), qkv(), []
    for fresh in (True, False, True):
        if fresh:
            torch._dynamo.reset()
            counters.clear()
        with attnrewrite.record() as report:
            fn(*args), fn(*args)
        reports.append(report)
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    assert len(report.sites) == 1 and reports == [report] * 3


@pytest.mark.parametrize("place", ["ahead of it", "at "])
def test_a_graph_break_within_an_attention(place):
    def fn(q, k, v):
        s = scores(q, k)
        if place == "ahead of it":
            torch._dynamo.graph_break()
        weights = s.softmax(-1)
        if place == "at ":
            torch._dynamo.graph_break()
        return weights @ v

    report = attnrewrite.explain(fn, *qkv())
    (warning,) = report.warnings
    line = fn.__code__.co_firstlineno + 4
    assert f"{__file__}:{line} is split by a graph break {place}" in warning and warning in str(report)


def test_other_breaks_give_no_warning():
    def fn(q, k, v, weight):
        out = causal(q, k, v)
        torch._dynamo.graph_break()
        out = causal(out, k, v)
        torch._dynamo.graph_break()
        return (out @ weight).softmax(-1)

    report = attnrewrite.explain(fn, *qkv(), torch.randn(16, 5))
    assert len(report.sites) == 2 and not report.warnings
    assert (
        "no attention was found" in json.loads(attnrewrite.explain(torch.sin, torch.ones(2)).to_json())["warnings"][0]
    )


def test_the_environment_writes_a_file_for_each_rank(tmp_path, monkeypatch):
    for name, rank in [("a/r.json", None), ("a/r.json", "0"), ("a/r.json", "1"), ("a/r.json", "1"), ("a/r.html", "1")]:
        torch._dynamo.reset()
        monkeypatch.setenv("ATTNREWRITE_REPORT", str(tmp_path / name))
        monkeypatch.setenv("RANK", rank or "")
        compiled(causal)(*qkv())
    counts = {x.name: len(Report.from_json(x.read_text()).sites) for x in tmp_path.glob("a/*.json")}
    assert counts == {"r.json": 1, "r.rank0.json": 1, "r.rank1.json": 2}
    assert (tmp_path / "a/r.rank1.html").read_text().startswith("<!DOCTYPE html>")
    monkeypatch.setenv("ATTNREWRITE_REPORT", str(tmp_path / "a/r.json/r.json"))
    with pytest.warns(UserWarning, match="cannot write ATTNREWRITE_REPORT"):
        assert compiled(causal)(*qkv(7)).isfinite().all()


def test_the_environment_switches_the_log_on(monkeypatch, capsys):
    log = logging.getLogger("attnrewrite")
    monkeypatch.setattr(log, "propagate", False)
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setenv("ATTNREWRITE_LOG", "info")
    try:
        compiled(causal)(*qkv())
    finally:
        log.setLevel(logging.NOTSET)
    assert "rewritten to sdpa [mask: causal]" in capsys.readouterr().err
    monkeypatch.setenv("ATTNREWRITE_LOG", "loud")
    with pytest.raises(Exception, match="ATTNREWRITE_LOG must be 0, 1, info or debug, not 'loud'"):
        compiled(causal)(*qkv(7))
