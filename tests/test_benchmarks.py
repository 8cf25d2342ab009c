import json
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import attention, chart, hstu, random_sites, rivals, workloads


def test_the_benchmark_runs_and_checks_answers(tmp_path):
    assert attention.main(["--length", "128", "--only", "dense", "--inference", "--json", str(tmp_path / "rows")]) == 0
    (row,) = json.loads((tmp_path / "rows").read_text())
    assert {"eager", "inductor", "flash", "attnrewrite"} <= set(row["ms"])


@pytest.mark.parametrize(
    "name", ["padded_gqa", "documents", "block_sparse", "sinks", "learned_bias", "image_windows", "decode"]
)
def test_the_experts_agree_with_the_plain_code(name, monkeypatch):
    monkeypatch.setattr(rivals, "torch", SimpleNamespace(**vars(torch) | {"compile": lambda fn, **_: fn}))
    work = workloads.WORKLOADS[name]("cpu", 160)
    for expert in work.experts.values():
        torch.testing.assert_close(expert(*work.inputs), work.plain(*work.inputs), atol=1e-4, rtol=1e-4)


def test_workloads_compile_side_by_side(tmp_path):
    flags = ["--length", "64", "--only", "image_windows", "hstu", "--inference", "--jobs", "2"]
    assert attention.main([*flags, "--json", str(tmp_path / "rows")]) == 0
    rows = json.loads((tmp_path / "rows").read_text())
    assert [row["workload"] for row in rows] == ["image_windows", "hstu"] and all(row["speedup"] for row in rows)


def test_a_wrong_rival_is_not_timed():
    work = workloads.dense("cpu", 16)
    work.experts = {"wrong": lambda q, k, v: v}
    row = attention.Heat("dense", work, "infer", {}).run()
    assert row["out"]["wrong"].startswith("WRONG") and set(row["ms"]) == {"eager", "inductor", "attnrewrite"}


def test_tokens_are_sorted_into_boxes_and_back():
    tokens = torch.arange(24).view(1, 1, 24, 1)
    boxed = rivals.into_boxes(tokens, (4, 6), (2, 3))
    assert boxed.flatten()[:12].tolist() == [0, 1, 2, 6, 7, 8, 3, 4, 5, 9, 10, 11]
    assert torch.equal(rivals.out_of_boxes(boxed, (4, 6), (2, 3)), tokens)


def test_the_model_benchmark_outlasts_a_failure_and_checks_answers(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    from benchmarks import models

    monkeypatch.setitem(models.MODELS, "broken", lambda *_: 1 / 0)
    flags = ["--device", "cpu", "--shrink", "32", "--compiler", "eager", "--json", str(tmp_path / "rows")]
    assert models.main([*flags, "--only", "broken", "gpt2"]) == 1
    rows = json.loads((tmp_path / "rows").read_text())
    assert [row["ok"] for row in rows] == [False, True] * 2
    for row in rows[1::2]:
        assert set(row["errors"]) == {"sdpa", "attnrewrite"} and len(row["kernels"]) == 2 and all(row["kernels"])


def test_the_benchmarks_of_tiles_find_both_operators_of_a_training_step():
    pytest.importorskip("triton")
    from benchmarks import tiles

    operators = tiles.recorded_operators(
        workloads.Workload(workloads.inputs("cpu", 1, 1, 80, 16), workloads.plain_with(torch.ge), {})
    )
    passes = [[x.problem.which for x in maker.plan(arguments, {})[1]] for maker, arguments, _ in operators]
    assert passes == [["forward"], ["query_grad", "key_grad"]]


def test_the_chart(tmp_path):
    rows = [("a<b", "infer", 2.5), ("a<b", "train", 0.8), ("wrong", "infer", 0.0)]
    (tmp_path / "rows").write_text(json.dumps([{"workload": w, "mode": m, "speedup": x} for w, m, x in rows]))
    chart.main([str(tmp_path / "rows"), "-o", str(tmp_path / "chart.svg")])
    assert {"a<b", "2.50x", "0.80x", "failed"} <= set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())


def test_the_hstu_benchmark_runs_and_checks_answers(capsys):
    hstu.compare(256, heavy_tailed=True, train=True, device="cpu")
    assert "train  ours" in capsys.readouterr().out


def test_random_sites_are_raced_and_checked(tmp_path):
    assert random_sites.main(["--first", "2", "--sites", "2", "--floor", "0", "--json", str(tmp_path / "rows")]) == 0
    rows = json.loads((tmp_path / "rows").read_text())
    assert [(row["seed"], row["right"], len(row["ms"])) for row in rows] == [(2, True, 3), (3, True, 3)]
