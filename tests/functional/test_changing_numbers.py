"""Numbers that change between direct calls give right results, and build no kernel each."""

import gc
import linecache
import math
import sys

import pytest
import torch

from attnrewrite.functional import attention, changing, hstu_attention, neighborhood_attention, sparse_attention
from attnrewrite.kernels.triton.codegen.build import Source, build
from attnrewrite.runtime import fused
from tests.functional.test_attention import OURS, compare, offsets, plain, tensors
from tests.helpers import forget_plans

TIMES, LEVELS = 1_700_000_000 + torch.arange(20), torch.linspace(0, 1, 20)
SETTINGS = {
    "large": (lambda n: {"mask_mod": lambda b, h, i, j: TIMES.to(j.device)[j] <= n}, TIMES[2:9].tolist()),
    "negative": (lambda n: {"mask_mod": lambda b, h, i, j: j <= i + n}, [-1, -2, 0, 3, -1, -7, 5]),
    "any integer": (lambda n: {"mask_mod": lambda b, h, i, j: j + n <= i}, [-1, sys.maxsize, 0, 2, -(2**40), -1, 9]),
    "divisor": (lambda n: {"mask_mod": lambda b, h, i, j: i * 2**30 // n >= j}, [2**30, 2**31, 2**29, 3, 2**32]),
    "float": (lambda x: {"mask_mod": lambda b, h, i, j: LEVELS.to(j.device)[j] < x}, [0.3, 0.6, 1e300, math.nan, 0.3]),
    "scale": (lambda x: {"scale": x, "causal": True}, [0.25, 0.3, 1.0, 0.01, 0.25]),
    "window": (lambda n: {"window": (n, n + 1)}, [3, 4, 9, 1, 3, 2**20]),
}


@pytest.fixture
def specs(monkeypatch):
    """Those that reach a kernel of ours, in a process that has seen no number yet."""
    seen, text_of = set(), fused.route_text
    forget_plans()
    changing._history.cache_clear()
    monkeypatch.setattr(fused, "route_text", lambda route: seen.add(route.spec) or text_of(route))
    return seen


@OURS
@pytest.mark.parametrize("name", SETTINGS)
def test_two_kernels_serve_all_values(name, kernel, device, specs, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", kernel)
    options, values = SETTINGS[name]
    for value in values:
        compare(tensors([1, 20], device=device), **options(value))
    assert len(specs) == 2 or (name, kernel) == ("scale", "tiled")  # which builds nothing


@pytest.mark.parametrize("name", SETTINGS)
def test_packed_sequences(name, specs):
    options, values = SETTINGS[name]
    for value in values[:3]:
        compare(tensors([30]), cu_seqlens_q=offsets([20, 10]), max_seqlen_q=20, **options(value))
    assert len(specs) == 2


def test_compiled_calls():
    def layer(q, k, v, now, fn):
        return fn(q, k, v, mask_mod=lambda b, h, i, j: TIMES[j] <= now)

    rewritten, args = torch.compile(layer, backend="aot_eager", fullgraph=True), tensors([1, 20])
    for n, now in enumerate(TIMES[3:8].tolist()):
        with torch.compiler.set_stance("fail_on_recompile" if n > 1 else "default"):
            torch.testing.assert_close(rewritten(*args, now, attention), layer(*args, now, plain))


TRIANGLE = torch.ones(2, 2).tril().to_sparse()
OTHER_CALLS = {
    "neighborhood": lambda q, k, v, scale: neighborhood_attention(q, k, v, 5, scale=scale),
    "hstu": lambda q, k, v, scale: hstu_attention(20, scale, q[0], k[0], v[0], offsets([12, 8])),
    "sparse": lambda q, k, v, scale: sparse_attention(q, k, v, TRIANGLE, scale=scale),
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_the_scale_of_other_calls(name, specs, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "cpp")
    call, (q, k, v) = OTHER_CALLS[name], tensors([1, 20])
    for scale in (1.0, 0.5, 0.25, 0.125):
        torch.testing.assert_close(call(q, k, v, scale), call(q * scale, k, v, 1.0))
    assert len(specs) == 2


def test_a_library_still_takes_any_scale(monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "sdpa")
    for scale in (0.1, 0.2):
        compare(tensors([1, 20]), scale=scale)


def test_generated_source_goes_with_its_kernels():
    def is_listed(digest):
        gc.collect()
        return any(digest in name for name in linecache.cache)

    first, second = (build.__wrapped__(Source(formulas="ANSWER = 42"), "skeleton.counters") for _ in range(2))
    digest = first.DIGEST
    del first
    assert is_listed(digest)
    del second
    assert not is_listed(digest)
