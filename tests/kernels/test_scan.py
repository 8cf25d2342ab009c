"""Attention without a normaliser: what `scan` takes, what it must not, and what is no candidate at all."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import attnrewrite
from attnrewrite.kernels.scan import chunks, steps
from tests.helpers import INF, check, check_fused, compiled, grid, padding, qkv, results, scores

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


@pytest.fixture
def small_chunks(monkeypatch):
    for name, value in {"MIN_CHUNK": 4, "MAX_CHUNK": 4, "MAX_CHUNKS_AT_ONCE": 4, "GROUP": 2}.items():
        monkeypatch.setattr(chunks, name, value)


def weighed(weigh):
    """`weigh` takes the scores, the positions, a number for each head, and one for each token."""

    def attend(q, k, v, rate, g):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
        return weigh(scores(q, k), *grid(q, k), rate, g).to(v.dtype) @ v

    return attend


def inputs(n=43, m=None, dtype=SINGLE, dim=8, **shape):
    q, k, v = (x.to(dtype) for x in qkv(n, m, dim, **shape))
    return q, k, v, torch.linspace(-0.4, 0.05, q.size(1))[:, None, None], torch.randn(*q.shape[:2], 1, m or n)


def retention(s, i, j, rate, g):
    return s * torch.where(i >= j, (rate * (i - j)).exp(), 0).to(s.dtype)


def gated(s, i, j, rate, g):
    total = (F.logsigmoid(g) / 4).cumsum(-1)
    return s * (total.mT - total).masked_fill(j > i, -INF).exp()


def from_the_last_key(s, i, j, rate, g):
    distance = i + (s.size(-1) - s.size(-2)) - j
    return (s * (rate * distance.clamp(min=0)).exp()).masked_fill(distance < 0, 0)


TAKEN = {
    "dense": lambda s, i, j, rate, g: s,
    "factors": lambda s, i, j, rate, g: s * g * rate / (i + 1),
    "padding": lambda s, i, j, rate, g: s.masked_fill((g < 0) | (i % 5 == 0), 0),
    "causal": lambda s, i, j, rate, g: s.tril(),
    "causal_with_padding": lambda s, i, j, rate, g: (s * g).tril(-1) * (g > 0),
    "retention": retention,
    "gated": gated,
    "from_the_last_key": from_the_last_key,
    "strictly_earlier": lambda s, i, j, rate, g: (s * (-rate * (j - i).abs()).exp()).tril(-1),
    "float_positions": lambda s, i, j, rate, g: s * torch.exp2((d := i.float() - j.float()) * rate) * (d >= 0),
    "power_of_a_number": lambda s, i, j, rate, g: s * (0.9 ** (i - j)).tril(),
    "power_of_a_tensor": lambda s, i, j, rate, g: s * ((rate + 0.9) ** (i.float() - j).clamp(min=0)).tril(),
}
LOOK_ALIKES = {
    "window": lambda s, i, j, rate, g: s.tril().triu(-5),
    "later_keys": lambda s, i, j, rate, g: s.triu(),
    "documents": lambda s, i, j, rate, g: s.tril() * (i // 7 == j // 7),
    "bias": lambda s, i, j, rate, g: (s + g).tril(),
    "finite_fill": lambda s, i, j, rate, g: s.masked_fill(j > i, 1.0),
    "squared_scores": lambda s, i, j, rate, g: (s * s).tril(),
    "two_sided_decay": lambda s, i, j, rate, g: s * (rate * (i - j).abs()).exp(),
    "squared_distance": lambda s, i, j, rate, g: (s * (-rate.abs() * (i - j) ** 2).exp()).tril(),
    "capped_distance": lambda s, i, j, rate, g: (s * (rate * (i - j).clamp(max=9)).exp()).tril(),
    "raised_distance": lambda s, i, j, rate, g: (s * (rate * (i - j).clamp(min=2)).exp()).tril(),
    "unequal_steps": lambda s, i, j, rate, g: (s * (rate * (2 * i - j)).exp()).tril(),
    "rate_of_the_key": lambda s, i, j, rate, g: (s * (-g.abs() * (i - j).abs()).exp()).tril(),
    "sum_of_levels": lambda s, i, j, rate, g: (s * (g.mT + g).exp()).tril(),
    "other_levels": lambda s, i, j, rate, g: (s * (g.mT - g.flip(-1)).exp()).tril(),
    "masked_levels": lambda s, i, j, rate, g: gated(s, i, j, rate, g).masked_fill(g < 0, 0),
    "power_law": lambda s, i, j, rate, g: (s * ((i - j).abs() + 1) ** rate).tril(),
    "fractional_power": lambda s, i, j, rate, g: (s * rate.detach().relu() ** ((i - j).abs() / 50)).tril(),
    "sign_by_thirds": lambda s, i, j, rate, g: (s * torch.where((i - j) % 3 == 1, -1.0, 1.0)).tril(),
}


@pytest.mark.parametrize("name", TAKEN)
def test_spellings(name, small_chunks):
    check_fused(weighed(TAKEN[name]), *inputs(kv_heads=2, value_dim=5), kernel="scan")


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes(name):
    assert not any(site.rewritten for site in check(weighed(LOOK_ALIKES[name]), *inputs(), kernel="scan"))


@pytest.mark.parametrize("kernel", ["cpp", "tiled"])
def test_other_kernels_take_what_is_no_scan(kernel):
    check_fused(weighed(LOOK_ALIKES["two_sided_decay"]), *inputs(), kernel=kernel)


@pytest.mark.parametrize("seed", range(12))
def test_random_sites(seed, small_chunks):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    name, n = draw.choice(sorted(TAKEN)), draw.randint(9, 70)
    more_keys = 0 if name == "gated" else draw.choice([0, draw.randint(1, 30)])
    shape = {"kv_heads": draw.choice([1, 2, 4]), "value_dim": draw.randint(1, 8), "batch": draw.randint(1, 2)}
    args = inputs(n, n + more_keys, draw.choice([SINGLE, BRAIN, HALF]), draw.randint(2, 8), **shape)
    check_fused(weighed(TAKEN[name]), *args, kernel="scan")


def test_powers_of_zero_and_of_negative_numbers(small_chunks):
    def attend(q, k, v, gamma):
        i, j = grid(q, k)
        return (scores(q, k) * gamma ** (i - j).clamp(min=0)).tril() @ v

    check_fused(attend, *qkv(37, dim=8), torch.tensor([-0.9, 0.0, 1.0, 1.05])[:, None, None], kernel="scan")


def features(q, k):
    return (F.elu(q) + 1) @ (F.elu(k) + 1).mT


def divided_before(q, k, v):
    w = features(q, k).tril()
    return (w / (w.sum(-1, keepdim=True) + 1e-6)) @ v


def divided_afterwards(q, k, v):
    w = features(q, k)
    return (w @ v) / w.sum(-1)[..., None]


def by_einsum(q, k, v):
    w = torch.einsum("bhid,bhjd->bjhi", q.relu(), k.relu())
    return torch.einsum("bjhi,bhjd->bihd", w * (w.sum(1, keepdim=True) + 1).reciprocal(), v).flatten(2)


def like_retnet(q, k, v):
    w = retention(scores(q, k), *grid(q, k), -0.1, None)
    return (w / w.detach().sum(-1, keepdim=True).abs().clamp(min=1)) @ v


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [(divided_before, x) for x in (SINGLE, BRAIN, HALF)]
    + [(divided_afterwards, BRAIN), (by_einsum, SINGLE), (like_retnet, SINGLE)],
)
def test_row_sums(fn, dtype):
    q, k, v = (x.to(dtype) for x in qkv(150))
    check_fused(fn, q, k, v + (100 if dtype == HALF else 3), count=2, kernel="scan")


@pytest.mark.parametrize("dtype", [BRAIN, HALF], ids=str)
def test_row_sums_under_autocast(dtype):
    def layers(q, k, v):
        with torch.autocast("cpu", dtype, enabled=q.dtype != torch.float64):
            return divided_before(q, k, divided_before(q, k, v))

    q, k, v = qkv(150)
    check_fused(layers, q, k, v + 3, count=4, kernel="scan", compiler="aot_eager", verify=True)


@pytest.mark.parametrize(
    "normalise",
    [lambda w: w / w.sum(-2, keepdim=True), lambda w: w / w.sum(-1)[..., None, :], lambda w: w.sum(-1, True) / (w + 1)],
)
def test_other_sums_stay(normalise):
    sites = check(lambda q, k, v: normalise(features(q, k)) @ v, *qkv(), kernel="scan")
    assert not any(site.rewritten for site in sites)


@pytest.mark.parametrize("poison", [torch.nan, INF, 3e38])
@pytest.mark.parametrize("decays", [False, True])
def test_keys_behind_the_mask_have_no_effect(decays, poison, small_chunks):
    def attend(q, k, v, keep):
        i, j = grid(q, k)
        s = scores(q, k) * (-0.1 * (i - j).abs()).exp() if decays else scores(q, k)
        return (s / keep.cumsum(-1).mT).masked_fill(keep.logical_not() | (j > i), 0) @ v

    q, k, v = qkv(43, dim=8)
    k[0, :, :6] = k[1, :, 30] = poison
    args = q, k, v, ~padding([6, 0], 43)
    ours, eager = (results(fn, args, False)[0] for fn in (compiled(attend, kernel="scan"), attend))
    torch.testing.assert_close(ours[0], eager[0])
    torch.testing.assert_close(ours[1, :, :30], eager[1, :, :30])
    assert poison < INF or not ours[1, :, 30:].isfinite().any()


@pytest.mark.parametrize(("rate", "n"), [(-200.0, 70), (0.8, 70), (6.0, 10)])
def test_steep_rates(rate, n):
    def attend(q, k, v, rate):
        i, j = grid(q, k)
        return (scores(q, k) * (rate * (i - j).clamp(min=0)).exp()).tril() @ v

    check_fused(attend, *qkv(n, dim=8), torch.tensor(rate), kernel="scan")


def test_states_beyond_the_range_of_float16_under_autocast():
    def attend(q, k, v):
        with torch.autocast("cpu", HALF):
            return (q @ k.mT).tril() @ v

    q, k, v = qkv(100, dim=8)
    check_fused(attend, q * 1e-3, k + 100, v + 100, kernel="scan", compiler="aot_eager", wide=False, train=False)


def test_one_graph_serves_all_lengths():
    def attend(q, k, v, rate, g):
        w = from_the_last_key(features(q, k), *grid(q, k), rate, g)
        return w @ v / w.sum(-1, keepdim=True)

    rewritten = compiled(attend, kernel="scan")
    args = inputs(5, 9)
    for x, dim in zip(args, (2, 2, 2), strict=False):
        torch._dynamo.mark_dynamic(x, dim)
    with attnrewrite.record() as report:
        rewritten(*args)
    assert [site.kernel for site in report.sites] == ["scan", "scan"]
    with torch.compiler.set_stance("fail_on_recompile"):
        for n, m in ((32, 32), (70, 1100), (12, 7)):
            check(attend, *inputs(n, m), rewritten=rewritten, train=False)


def test_under_inductor():
    check_fused(weighed(retention), *inputs(100), kernel="scan", compiler="inductor", train=False)


@pytest.mark.parametrize("length", [torch.tensor(150), torch.tensor([100, 50])], ids=["given", "computed"])
@pytest.mark.parametrize("name", ["dense", "causal", "power_of_a_number"])
def test_a_length_from_data_goes_to_another_kernel(name, length):
    def attend(q, k, v, length):
        n = (length.sum() if length.ndim else length).item()
        torch._check(n > 1)
        torch._check(n <= q.size(2))
        return weighed(TAKEN[name])(*(x[:, :, :n] for x in (q, k, v)), None, None)

    rewritten = compiled(attend, fullgraph=True, compiler="aot_eager")
    assert all(site.kernel != "scan" for site in check(attend, *inputs(200)[:3], length, rewritten=rewritten))


def test_memory_is_linear_in_the_length():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
            return result

    def watching(graph, examples):
        def run(*args):
            with largest:
                return graph(*args)

        return run

    largest, args = Largest(), inputs(n := 100_000, heads=1, batch=1)
    out = compiled(weighed(retention), force=False, compiler=watching)(*args)
    assert largest.elements <= n * chunks.MIN_CHUNK
    last = weighed(retention)(*(x[:, :, -200:] for x in args[:3]), *args[3:])
    torch.testing.assert_close(out[:, :, -50:], last[:, :, -50:])


def test_few_tokens_are_left_to_others():
    (site,) = check(weighed(retention), *inputs(80, dim=64), force=False, train=False)
    assert site.kernel != "scan" and "too few tokens" in site.alternatives["scan"]


def test_a_stored_program():
    class Retention(torch.nn.Module):
        def forward(self, q, k, v):
            return like_retnet(q, k, v)

    length = {2: torch.export.Dim("length", min=2, max=4096)}
    program = torch.export.export(Retention(), qkv(), dynamic_shapes=[length] * 3)
    stored = attnrewrite.rewrite(program, options={"kernel": "scan"})
    assert "stored_attention" in str(stored.graph)
    check(like_retnet, *qkv(75), rewritten=stored.module())


def test_a_stored_program_keeps_its_row_sums_under_autocast():
    class Normalised(torch.nn.Module):
        def forward(self, q, k, v):
            with torch.autocast("cpu", BRAIN):
                return divided_before(q, k, v)

    stored = attnrewrite.rewrite(torch.export.export(Normalised(), args := qkv()), options={"kernel": "scan"})
    assert torch.equal(stored.module()(*args), Normalised()(*args))


def test_chains_that_are_no_attention_are_not_looked_at():
    up, down = (torch.nn.Parameter(torch.randn(2, *shape)) for shape in ((16, 64), (64, 16)))
    a, b = torch.randn(16, 64), torch.randn(64, 16)

    def model(x):
        x = x @ up.half().float() @ down.half().float()
        x = x @ a @ b
        return x.relu() @ (x.mT @ x)

    rewritten = compiled(model, dynamic=True)
    with attnrewrite.record() as report:
        rewritten(torch.randn(2, 100, 16))
    with torch.compiler.set_stance("fail_on_recompile"):
        rewritten(torch.randn(2, 90, 16))
    assert not report.sites


def with_a_large_state(n, dtype, device="cpu"):
    """Keys and values share offsets, so that their state grows with the length. The queries cancel most of it."""
    q, k, v = qkv(n, dim=32, heads=1, batch=1)
    return [x.to(device, dtype) for x in (F.layer_norm(q, (32,)), k + 2, v + 2)]


@pytest.mark.parametrize("dtype", [BRAIN, HALF], ids=str)
@pytest.mark.parametrize("mask", [torch.tril, torch.clone])
def test_queries_that_cancel_the_state(mask, dtype):
    check_fused(lambda q, k, v: mask(q @ k.mT / 32) @ v, *with_a_large_state(1024, dtype), kernel="scan")


def test_the_pieces_for_tf32_add_up(monkeypatch):
    monkeypatch.setattr(steps, "rounds_to_tf32", lambda device: True)
    check_fused(weighed(retention), *inputs(), kernel="scan")
