"""Heads over 256, as in autoencoders, Gemma 4 and latent attention."""

import pytest
import torch
import torch.nn.functional as F

from attnrewrite.kernels import Target
from attnrewrite.kernels.triton.portable import wide as portable
from attnrewrite.kernels.triton.sm90 import wide
from tests.gpu.watching import expecting, poison_free_memory
from tests.helpers import INF, check, check_fused, compiled, qkv, results
from tests.kernels import cases
from tests.kernels.triton.test_wide_heads import NAMES, with_heads

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite")]
MORE = ["documents", "added_fill_as_data", "finite_fill_on_an_empty_batch", "cap", "nan_rows_cleaned", "one_query"]
HEADS = [(512, 512), (320, 320), (576, 512), (264, 136)]


def tokens(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def is_hopper():
    return Target.of(torch.device("cuda", 0)).is_hopper


@pytest.mark.parametrize(("number", "name"), list(enumerate(NAMES + MORE)))
def test_cases(number, name, monkeypatch):
    """With so few multiprocessors, some blocks run whole and the last ones in parts."""
    with_heads(monkeypatch, *HEADS[number % 4])
    monkeypatch.setattr(wide, "multiprocessors", lambda device: 6 if number % 3 else 132)
    monkeypatch.setattr(wide, "MIN_STEPS_IN_A_PART", 1)
    monkeypatch.setattr(portable, "CHUNK", 128)
    fn, args = cases.build(name, torch.float16 if number % 5 < 2 else torch.bfloat16, "cuda")
    poison_free_memory()
    with expecting({"wide", "chunks"}):
        check_fused(fn, *args, kernel="triton")


@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 576), (torch.float32, 320)])
def test_what_hoppers_kernel_does_not_take(dtype, dim, monkeypatch):
    with_heads(monkeypatch, dim, dim)
    fn, args = cases.build("finite_fill_on_empty_rows", dtype, "cuda")
    with expecting({"slabs", "chunks"}):
        check_fused(fn, *args, kernel="triton")


def test_both_passes_drop_the_same_weights():
    """The output is linear in the values, so its product with its gradient equals theirs with theirs."""
    f = compiled(lambda q, k, v: F.dropout((q @ k.mT / 23).softmax(-1), 0.5) @ v, kernel="triton")
    q, k, v = (tokens(1, 2, 300, 512).requires_grad_() for _ in range(3))
    out = f(q, k, v)
    (grad,) = torch.autograd.grad(out, v, out.detach())
    torch.testing.assert_close((grad.float() * v).sum(), out.float().square().sum(), rtol=0.02, atol=0)


def test_an_autoencoders_sdpa_call():
    def f(q, k, v):
        return F.scaled_dot_product_attention(*(x.flatten(2).mT[:, None].contiguous() for x in (q, k, v)))

    sites = check(f, *tokens(3, 1, 512, 50, 50), rewritten=torch.compile(f, backend="attnrewrite"))
    assert [site.kernel for site in sites] == ["triton"] * is_hopper()


def test_lengths_that_vary():
    f = cases.masked_by(lambda i, j: j <= i + 100)
    rewritten = compiled(f, dynamic=True, kernel="triton")
    for n, m in (70, 200), (4400, 4500), (9, 2600):
        check(f, *(x.to("cuda", torch.bfloat16) / 2 for x in qkv(n, m, dim=512, heads=2, batch=1)), rewritten=rewritten)


def test_keys_that_are_the_first_features_of_the_values():
    def f(q, cache):
        return (q @ cache[..., :272].mT / 16).softmax(-1) @ cache

    check_fused(f, tokens(2, 1, 40, 272), tokens(2, 1, 300, 320), train=False, kernel="triton")


def with_a_second_product(q, q_rotary, cache, rotary_cache, lengths):
    logits = torch.einsum("bshc,btc->bsht", q, cache) + torch.einsum("bshr,btr->bsht", q_rotary, rotary_cache)
    logits = logits.masked_fill(torch.arange(cache.size(1), device="cuda") >= lengths, -INF)
    return torch.einsum("bsht,btc->bshc", (logits / 24).softmax(-1), cache)


def with_one_cache(q, cache, lengths):
    keep = torch.arange(cache.size(2), device="cuda") < lengths
    return (q @ cache.mT / 24 + (~keep * -1e9).to(q.dtype)).softmax(-1) @ cache[..., :512]


@pytest.mark.parametrize(
    ("step", "shapes"),
    [
        (with_a_second_product, [(5, 1, 128, 512), (5, 1, 128, 64), (5, 3001, 512), (5, 3001, 64)]),
        (with_a_second_product, [(5, 1, 16, 512), (5, 1, 16, 32), (5, 3001, 512), (5, 3001, 32)]),
        (with_one_cache, [(5, 1, 40, 576), (5, 1, 3001, 576)]),
    ],
)
def test_a_latent_cache_is_read_once(step, shapes):
    args = *(tokens(*x) for x in shapes), torch.tensor([1, 64, 700, 3000, 3001], device="cuda").view(-1, 1, 1, 1)
    rewritten = compiled(step, kernel="triton")
    with expecting({"wide"}) as passes, torch.no_grad():
        (site,) = check(step, *args, train=False, rewritten=rewritten)
        (first,) = results(rewritten, args, train=False)
        for _ in range(20):
            poison_free_memory()
            assert torch.equal(rewritten(*args), first)
    assert passes[0].outcome.arguments.get("KEYS_HOLD_VALUES") or not is_hopper()
    assert ("further product" in site.reason) == (step is with_a_second_product)
