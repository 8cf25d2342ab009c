import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import attnrewrite
from attnrewrite.compat import inductor
from attnrewrite.files import CACHE_VARIABLE
from attnrewrite.runtime import timings
from tests.helpers import TRITON_DEVICE, check_fused, forget_plans, needs_triton, qkv
from tests.kernels.cases import added, masked_by

CPU = torch.device("cpu")
SAMPLE = Path(__file__).with_name("timings_format_1.json")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    return timings.folder()


@pytest.fixture
def timed(monkeypatch):
    """A step gives its own time."""
    steps = []
    monkeypatch.setattr(timings, "milliseconds", lambda step, device: steps.append(step) or step())
    return steps


def fastest(question="any", **times):
    return timings.fastest({"about": question}, {name: lambda ms=ms: lambda: ms for name, ms in times.items()}, CPU)


def test_times_are_kept_for_their_question_and_candidates(timed):
    assert fastest(a=2.0, b=1.0) == "b"
    timings._known.clear()
    assert fastest(a=2.0, b=3.0) == "b" and fastest(a=2.0) == "a" and len(timed) == 2 * timings.ROUNDS
    assert fastest("another", a=2.0, b=3.0) == "a"
    assert fastest(a=2.0, b=3.0, c=4.0) == "a"


def test_the_stored_sample_is_found_and_read(timed, folder, monkeypatch):
    monkeypatch.setattr(timings, "_machine", lambda device: ["a GPU", "2.11.0"])
    folder.mkdir()
    (folder / "65266c48495cf721fa97381460b2f71d.json").write_bytes(SAMPLE.read_bytes())
    assert fastest(a=1.0, b=2.0) == "b" and not timed


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff{", b"[]", b'{"format":1,"ms":3}', b'{"format":1,"ms":{"a":NaN,"b":"1"}}', b"[" * 10**5],
    ids=range(6),
)
def test_a_damaged_entry_is_timed_again_and_replaced(damage, timed, folder):
    fastest(a=2.0, b=1.0)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage)
    timings._known.clear()
    assert fastest(a=2.0, b=3.0) == "a"
    assert json.loads(entry.read_text())["ms"] == {"a": 2.0, "b": 3.0}


def test_concurrent_writers_leave_one_whole_entry(timed, folder):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda n: fastest(a=2.0, b=1.0, **{f"c{n}": 3.0}), range(64))) == {"b"}
    (entry,) = folder.iterdir()
    assert json.loads(entry.read_text())["ms"].keys() > {"a", "b"}


def test_a_folder_that_cannot_be_written_costs_only_time(timed, monkeypatch, caplog):
    monkeypatch.setenv(CACHE_VARIABLE, os.devnull)
    assert [fastest(question, a=2.0, b=1.0) for question in (1, 1, 2)] == ["b"] * 3
    assert len(timed) == 4 * timings.ROUNDS and caplog.text.count(CACHE_VARIABLE) == 1


def test_other_candidates_for_one_question_share_its_entry(timed):
    for _ in range(2):
        assert fastest(a=2.0, b=1.0) == "b" and fastest(c=1.0, d=2.0) == "c"
        timings._known.clear()
    assert len(timed) == 4 * timings.ROUNDS


def test_without_memory_for_timing_the_first_candidate_stays(monkeypatch, folder):
    monkeypatch.setattr(timings, "milliseconds", mock.Mock(side_effect=torch.OutOfMemoryError))
    assert fastest(a=2.0, b=1.0) == "a" and not folder.exists()


def test_a_failing_candidate_loses_and_is_not_stored(timed, folder):
    assert timings.fastest({}, {"a": lambda: 1 / 0, "b": lambda: lambda: 9.0}, CPU) == "b"
    assert not folder.exists()


def test_modes_and_inductors_option_ask_for_it():
    asking = [("max-autotune", {}), ("max-autotune-no-cudagraphs", {}), (None, {"max-autotune": True})]
    assert all(inductor.autotunes(*x) for x in asking)
    assert not inductor.autotunes(None, {}) and not inductor.autotunes("reduce-overhead", {})


@needs_triton
def test_timing_tiles_leaves_a_learned_gradient_right(folder, monkeypatch):
    monkeypatch.setattr(timings, "ROUNDS", 1)
    if TRITON_DEVICE == "cpu":
        monkeypatch.setattr(timings, "milliseconds", lambda step, device: 1.0)
        monkeypatch.setattr(
            "attnrewrite.rewriting.rewriter.target_of", lambda *_: attnrewrite.kernels.Target("cpu", tunes=True)
        )
    args = [x.to(TRITON_DEVICE, torch.float16) for x in (*qkv(70, heads=1, batch=1), torch.randn(70, 70))]
    check_fused(
        added, *args, kernel="triton", **({"compiler": "inductor", "max_autotune": True} if args[0].is_cuda else {})
    )
    entries = [json.loads(x.read_text()) for x in folder.iterdir()]
    assert sorted(x["question"]["pass"] for x in entries) == ["forward", "key_grad", "query_grad"]
    assert all(len(x["ms"]) > 2 for x in entries)


@pytest.mark.gpu
def test_kernels_are_timed_once_and_draw_no_random_numbers(monkeypatch):
    fn, args = masked_by(lambda i, j: j <= i), [x.to("cuda", torch.bfloat16) for x in qkv(1024, dim=64, heads=32)]
    state, kernels = torch.cuda.get_rng_state(), []
    for _ in range(2):
        torch._dynamo.reset()
        forget_plans()
        timings._known.clear()
        rewritten = torch.compile(fn, backend="attnrewrite", mode="max-autotune")
        site = check_fused(fn, *args, rewritten=rewritten, train=False)
        kernels.append(site.reason)
        monkeypatch.setattr(timings, "milliseconds", None)
    assert "when timed on this GPU" in kernels[0] and kernels[0] == kernels[1]
    assert torch.equal(state, torch.cuda.get_rng_state())
