"""The kernels for few queries and for sites of one tile."""

import pytest
import torch

from attnrewrite.kernels.triton.portable import schemes, teams
from attnrewrite.runtime.faults import Rejected
from attnrewrite.runtime.numbers import example_of
from tests.helpers import (
    INF,
    TRITON_DEVICE,
    check_fused,
    grid,
    needs_triton,
    noting_passes,
    padding,
    qkv,
    refusing,
    scores,
)
from tests.kernels.cases import added, masked_by

pytestmark = needs_triton


@pytest.fixture
def launched():
    """Call it for the last choice and launch of each pass."""
    with noting_passes() as passes:
        yield lambda: {x.problem.which: x for x in passes}


def on_device(*tensors):
    return [x.to(TRITON_DEVICE, torch.float16 if x.is_floating_point() else x.dtype) for x in tensors]


def with_sink(q, k, v, keep, sink):
    s = scores(q, k).masked_fill(~keep, -INF)
    return torch.cat([s, sink.view(1, -1, 1, 1).expand(*s.shape[:3], 1)], -1).softmax(-1)[..., :-1] @ v


def sloped(q, k, v, keep, slopes):
    i, j = grid(q, k)
    s = scores(q, k) + slopes.detach().view(-1, 1, 1) * (j - i) / 99
    return s.masked_fill(~keep, -INF).softmax(-1) @ v


DECODERS = {
    "sink": with_sink,
    "slopes": sloped,
    "fill_in_an_empty_cache": lambda q, k, v, keep, _: added(q, k, v, (~(keep & ~keep[..., -1:])).to(q.dtype) * -3e4),
    "window": lambda q, k, v, *_: masked_by(lambda i, j: (j > i + 70) & (j <= i + 290))(q, k, v),
    "silu": lambda q, k, v, keep, _: (torch.nn.functional.silu(scores(q, k)) * keep / 16) @ v,
}


@pytest.mark.parametrize(("name", "queries"), list(zip(DECODERS, [2, 3, 1, 5, 20], strict=True)))
def test_few_queries_share_a_block_and_split_their_keys(name, queries, launched, monkeypatch):
    def f(q, k, v, *rest):
        return DECODERS[name](q, k.repeat_interleave(3, 1), v.repeat_interleave(3, 1), *rest)

    monkeypatch.setattr(schemes, "MIN_CHUNK", 1)
    args = *qkv(queries, 330, heads=3, kv_heads=1), padding([330, 70], 330), torch.randn(3)
    check_fused(f, *on_device(*args), kernel="triton")
    problem, choice, launch, _ = launched()["forward"]
    assert choice.scheme.name == "split" and example_of(launch.arguments["chunks"]) > 2
    assert launch.arguments["pack"] * example_of(problem.extents[2]) == 3 * queries


LIMITS = {
    "below": (lambda i, j, n: j < n, -INF),
    "up_to": (lambda i, j, n: j <= n, -3e4),
    "in_32_bits": (lambda i, j, n: j + 3 <= n.clamp(-9, 999).int(), -INF),
    "in_a_window": (lambda i, j, n: (n > j) & (j > i + 70), -3e4),
}


@pytest.mark.parametrize("name", LIMITS)
def test_few_queries_find_their_live_keys_without_a_tile_map(name, launched):
    lengths = torch.tensor([2**63 - 1, 128, 75, 3 if LIMITS[name][1] == -INF else -(2**63)]).view(-1, 1, 1, 1)
    site = check_fused(masked_by(*LIMITS[name]), *on_device(*qkv(2, 200, heads=1, batch=4), lengths), kernel="triton")
    assert "past each length" in site.reason and not any(x.problem.tile_map for x in launched().values())


@pytest.mark.parametrize("lengths", [None, [130, 130, 130], [130, 20, 70], [70, 0, 70]])
def test_two_samples_add_up_the_gradient_of_their_bias_together(lengths, launched, monkeypatch):
    def f(q, k, v, bias, keep):
        return (scores(q, k) + bias).masked_fill(~keep, -3e4).softmax(-1) @ v if lengths else added(q, k, v, bias)

    monkeypatch.setattr(teams, "MIN_PROGRAMS", 0)
    args = *qkv(70, 140, heads=2, batch=3), torch.randn(2, 70, 140), padding(lengths or [1], 140)
    check_fused(f, *on_device(*args), kernel="triton")
    assert launched()["query_grad"].choice.scheme.name == "teams"


def table_and_shift(q, k, v, table, shifts):
    i, j = grid(q, k)
    return added(q, k, v, table[:, i - j + 19] + shifts.detach())


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (added, [(2, 20, 20)]),
        (added, [(7, 1, 20, 20)]),
        (table_and_shift, [(2, 39), (7, 1, 20, 20)]),
        (lambda q, k, v, scale: (scores(q, k) * scale).softmax(-1) @ v, [(2, 1, 1)]),
        (lambda q, k, v, sink: with_sink(q, k, v, torch.ge(*grid(q, k)), sink), [(2,)]),
    ],
    ids=["shared_bias", "bias_of_each_window", "table_and_shift", "scale", "sink"],
)
def test_tiny_windows_share_a_program(fn, shapes, launched, monkeypatch):
    monkeypatch.setattr(schemes, "multiprocessors", lambda device: 0)
    check_fused(fn, *on_device(*qkv(20, heads=2, batch=7), *map(torch.randn, shapes)), kernel="triton")
    assert {which: example_of(x.outcome.programs) for which, x in launched().items()} == {"forward": 2, "backward": 2}


@pytest.mark.parametrize(("queries", "keys"), [(3, 130), (40, 40)], ids=["split", "pooled"])
def test_a_scheme_that_does_not_fit_gives_way_to_the_portable_one(queries, keys, launched, monkeypatch):
    def f(q, k, v):
        i, j = grid(q, k)
        return scores(q, k).masked_fill(j > i - 2, -1e4).softmax(-1) @ v

    refusing(monkeypatch, lambda x: x.function.__name__.startswith(("split", "pooled")), Rejected("too large"))
    check_fused(f, *on_device(*qkv(queries, keys, heads=1, batch=1)), kernel="triton")
    assert [x.choice.scheme.name for x in launched().values()] == ["plain"] * 3
