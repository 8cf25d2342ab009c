"""What the conformance cases do not reach: other vector widths, ways to share the work, and the functions' edges."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attnrewrite.kernels import PROVIDERS, Target
from attnrewrite.kernels.cpp import sums
from attnrewrite.spec import AttentionSpec, Operands
from attnrewrite.spec import algebra as al
from attnrewrite.spec.expr import KEY, QUERY, SCORE, const, load
from tests.helpers import INF, check_fused, compiled, padding, qkv, results, scores, threads
from tests.kernels import cases

CPP = next(x for x in PROVIDERS if x.name == "cpp")


def decoder(fill):
    def f(q, k, v, keep):
        k, v = (x.repeat_interleave(q.size(1) // k.size(1), 1) for x in (k, v))
        return scores(q, k).masked_fill(~keep, fill).softmax(-1) @ v

    return f


def decoding(queries, group, dim=48):
    return *qkv(queries, 150, dim, 2 * group, 2, value_dim=16, batch=3), padding([150, 0, 67], 150)


@pytest.mark.parametrize("capability", ["AVX2", "DEFAULT"])
def test_narrower_vectors(capability, forget, monkeypatch):
    if capability == "AVX2" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the other tests run at this width, or the processor lacks it")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    for name in ("learned_bias", "added_fill_as_data", "head_sizes_20_7"):
        fn, args = cases.build(name, torch.float16)
        check_fused(fn, *args, kernel="cpp")
    check_fused(decoder(-1e9), *decoding(1, 4), kernel="cpp")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("queries", "group", "dim"), [(1, 1, 48), (1, 2, 48), (3, 1, 48), (2, 2, 48), (1, 1, 20), (1, 5, 48)]
)
def test_few_queries(queries, group, dim, dtype):
    *tensors, keep = decoding(queries, group, dim)
    for fill in (-INF, -1e9):
        check_fused(decoder(fill), *(x.to(dtype) for x in tensors), keep, kernel="cpp")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("queries", "group"), [(1, 1), (2, 2), (4, 2), (129, 1)])
def test_both_passes_round_huge_scores_alike(queries, group, dtype):
    """Each row picks one key, so the gradients of the values add up to that of the output."""
    q, k, v, keep = decoding(queries, group)
    q, k, v = (x.to(dtype).requires_grad_() for x in (q * 3e3, k * 3e3, v))
    with threads(1):
        out = compiled(decoder(-INF), kernel="cpp")(q, k, v, keep | (torch.arange(150) < 5))
    with threads(7):
        out.sum().backward()
    assert torch.equal(v.grad.sum(2), torch.full_like(v.grad[:, :, 0], queries * group))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("queries", "dim"), [(1, 20), (1, 48), (40, 20)])
def test_a_cache_that_is_stored_by_feature(queries, dim, dtype):
    *tensors, keep = decoding(queries, 1, dim)

    def f(q, k, v, keep):
        return scores(q, k.mT).masked_fill(~keep, -1e9).softmax(-1) @ v.mT

    q, k, v = (x.to(dtype) for x in tensors)
    check_fused(f, q, k.mT.contiguous(), v.mT.contiguous(), keep, kernel="cpp")


@pytest.mark.parametrize(("start", "dim"), [(0, 16), (1, 16), (2, 6), (0, 7)])
def test_bfloat16_pairs_at_odd_places(start, dim):
    def f(q, k, v, keep):
        return decoder(-1e9)(*(x[..., start : start + dim] for x in (q, k, v)), keep)

    check_fused(f, *(x.bfloat16() for x in qkv(131, 67, dim=20)), padding([67, 13], 67), kernel="cpp")


@pytest.mark.parametrize("copied", [0, sums.MAX_COPIED])
@pytest.mark.parametrize("shape", [(1, 1, 1, 150), (1, 1, 270, 150), (1, 2, 1, 150), (2, 1, 1, 150), (2, 2, 270, 150)])
def test_threads_share_a_learned_gradient_and_agree_bit_for_bit(shape, copied, monkeypatch):
    monkeypatch.setattr(sums, "MAX_COPIED", copied)
    args, fn = (*qkv(270, 150, heads=2), torch.randn(shape)), compiled(cases.added, kernel="cpp")
    with threads(5):
        check_fused(cases.added, *args, rewritten=fn)
        first, *others = (results(fn, args, train=True) for _ in range(4))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def evaluate(formula, values):
    """Without a softmax, one key whose value is 1 gives the formula as the output."""
    q = torch.ones(1, 1, len(values), 1)
    spec = AttentionSpec(formula(load(0, "float", (QUERY,))), softmax=False)
    return CPP.run(spec, Operands(q, q[:, :, :1], q[:, :, :1], None, [values], []), Target("cpu"), False)[0].flatten()


def everywhere():
    sizes = torch.cat(
        [torch.logspace(-37, 38, 3000), torch.linspace(0, 100, 3000), torch.tensor([65519.0, 65520, INF])]
    )
    return torch.cat([sizes, -sizes, torch.tensor([torch.nan])])


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "tanh", "sigmoid"])
def test_functions_are_as_precise_as_float32(name):
    values = everywhere()
    got, want = evaluate(lambda x: al.apply(name, x), values), getattr(torch, name)(values.double()).float()
    torch.testing.assert_close(got, want, rtol=1e-6, atol=2e-38, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_is_exact(dtype):
    values = torch.cat([everywhere(), 1 + torch.arange(64) / 2048])
    got, want = evaluate(lambda x: al.round_to(x, dtype), values), values.to(getattr(torch, dtype)).float()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def test_a_product_is_rounded_before_it_is_added():
    values = torch.randn(100)
    assert torch.equal(evaluate(lambda x: al.add(al.mul(x, x), const(-0.3)), values), values * values - 0.3)


@pytest.mark.parametrize("index", [al.add(KEY, const(1)), al.sub(QUERY, KEY), al.mul(KEY, const(2**40))], ids=repr)
def test_an_index_out_of_range_raises(index):
    spec = AttentionSpec(al.add(SCORE, load(0, "float", (index,))))
    with pytest.raises(IndexError, match="out of its range"):
        CPP.run(spec, Operands(*qkv(24), None, [torch.zeros(24)], []), Target("cpu"), False)


def test_the_callers_subnormal_numbers_survive():
    fn, args = cases.build("dense")
    with threads(2):
        compiled(fn, kernel="cpp")(*args)
        assert (torch.full((2**18,), 1e-30) * 1e-10).all()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_window_over_65536_tokens_trains_in_little_memory():
    code = "from benchmarks.window import *; print(extra_mib(training(65536, heads=1, window=128, compiler='eager')))"
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[3], capture_output=True, check=True)
    assert float(done.stdout) < 512  # the scores would take 16 GiB, and the results take 64 MiB
