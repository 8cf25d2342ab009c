"""Other combinations of an attention's sums, and their look-alikes."""

import pytest
import torch
import torch.nn.functional as F

import attnrewrite
from tests.helpers import INF, TRITON_DEVICE, check, check_fused, compiled, grid, needs_triton, padding, qkv, scores
from tests.patterns.algebra import (
    IN_CHUNKS,
    LOOK_ALIKES,
    MIXES,
    NEED_THE_LARGEST_KEY,
    SOFTMAXES,
    STATES,
    afterwards,
    running,
    running_in_bits,
    top,
    total,
)

TRITON = pytest.param("triton", marks=needs_triton)
N = 24


def causal(finish):
    def attention(q, k, v):
        i, j = grid(q, k)
        return finish(scores(q, k).masked_fill(j > i, -INF), v)

    return attention


def on(kernel, *tensors, dtype=torch.float32):
    device = TRITON_DEVICE if kernel == "triton" else "cpu"
    return [x.to(device, dtype if x.is_floating_point() else None) for x in tensors]


def trainable(name, dtype):
    return torch.float32 if name in NEED_THE_LARGEST_KEY else dtype


@pytest.mark.parametrize("name", SOFTMAXES)
def test_a_softmax_in_disguise_is_one_plain_call(name):
    fn = causal(SOFTMAXES[name])
    assert "also gives" not in check_fused(fn, *qkv()).reason
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, *args: fn(*args)})()
    with attnrewrite.record() as report:
        stored = attnrewrite.rewrite(torch.export.export(module, qkv()), options={"force": True})
    assert [site.rewritten for site in report.sites] == [True]
    check(fn, *qkv(), rewritten=stored.module())


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [("cpp", torch.float32), ("tiled", torch.bfloat16), pytest.param("triton", torch.float32, marks=needs_triton)],
)
@pytest.mark.parametrize("name", STATES)
def test_statistics_come_from_the_state(name, kernel, dtype):
    site = check_fused(causal(STATES[name]), *on(kernel, *qkv(heads=2), dtype=trainable(name, dtype)), kernel=kernel)
    assert "also gives each row's" in site.reason


@needs_triton
@pytest.mark.parametrize(
    "name", ["largest_of_each_head", "z_loss", "large_epsilon", "whole_state_with_a_detached_maximum"]
)
def test_a_peak_in_bits(name):
    check_fused(causal(STATES[name]), *on("triton", *qkv(70, heads=2), dtype=torch.float16), kernel="triton")


@pytest.mark.parametrize("name", ["large_epsilon", "z_loss", "whole_state"])
def test_states_under_inductor_with_dynamic_shapes(name):
    rewritten = compiled(fn := causal(STATES[name]), dynamic=True, compiler="inductor" if "z" in name else "aot_eager")
    first = check_fused(fn, *qkv(), rewritten=rewritten)
    assert check_fused(fn, *qkv(33, batch=3), rewritten=rewritten) == first


def test_a_stored_program_keeps_a_site_whose_statistics_are_needed():
    fn = causal(STATES["z_loss"])
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, *args: fn(*args)})()
    with attnrewrite.record() as report:
        stored = attnrewrite.rewrite(torch.export.export(module, qkv()), options={"force": True})
    assert "statistics of its rows" in report.sites[0].reason
    check(fn, *qkv(), rewritten=stored.module())


@pytest.mark.parametrize("divides_last", [False, True])
def test_exponentials_written_over_the_scores(divides_last):
    def finish(s, v):
        s -= top(s)
        torch.exp(s, out=s)
        return s @ v / total(s) if divides_last else s / total(s) @ v

    check_fused(causal(finish), *qkv(), train=False)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_left_alone(name):
    sites = check(causal(LOOK_ALIKES[name]), *qkv())
    assert sites and not any(site.rewritten for site in sites)


@pytest.mark.parametrize("fill", [-INF, -1e9, -3e38])
@pytest.mark.parametrize(("kernel", "dtype"), [("cpp", torch.float32), ("tiled", torch.bfloat16)])
@pytest.mark.parametrize("name", IN_CHUNKS)
def test_chunks_of_keys(name, kernel, dtype, fill):
    """One sample has keys in the first chunk only. With a finite fill one has none, and gives the plain average."""

    def attention(q, k, v, keep):
        return IN_CHUNKS[name](lambda keys: scores(q, k[:, :, keys]).masked_fill(~keep[..., keys], fill), v, 10)

    keep = padding([N, 7, 0 if fill > -INF else 15], N)
    check_fused(attention, *on(kernel, *qkv(batch=3), keep, dtype=trainable(name, dtype)), count=3, kernel=kernel)


MASKED_THEN_SCALED = {
    "filled": lambda s, keep: s.masked_fill(~keep, -1e9) * 0.3 / 6**0.5,
    "added": lambda s, keep: (s + (~keep).to(s.dtype) * -1e9) * 0.3 / 6**0.5,
    "summed": lambda s, keep: (x := s.masked_fill(~keep, -1e9)).detach() + 0.5 * x,
    "clamped": lambda s, keep: s.masked_fill(~keep, -INF).clamp(min=-1e9) * 0.3 / 6**0.5,
    "capped": lambda s, keep: torch.minimum(s, torch.where(keep, 1e9, -1e9).to(s.dtype)) * 0.3 / 6**0.5,
    "as_a_distance": lambda s, keep: -(-s).masked_fill(~keep, 1e9) * 0.3 / 6**0.5,
}
SCALED_SAFELY = {
    "scaled_first": lambda s, keep: (s * 0.3 / 6**0.5).masked_fill(~keep, -1e9),
    "by_a_power_of_two": lambda s, keep: s.masked_fill(~keep, -1e9) / 8,
    "clamped_last": lambda s, keep: (s * 0.3).masked_fill(~keep, -INF).clamp(min=-1e9),
    "added_last": lambda s, keep: s * 0.3 + (1 - keep.to(s.dtype)) * -1e9,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("steps", [*MASKED_THEN_SCALED, *SCALED_SAFELY])
@pytest.mark.parametrize("name", ["running", "stacked", "joined"])
def test_a_row_of_fills_in_chunks_that_are_not_all_fused(name, steps, dtype):
    """The last chunk has one key and stays as written. Its fill must tie with those of the other chunks."""

    def attention(q, k, v, keep):
        finish = (MASKED_THEN_SCALED | SCALED_SAFELY)[steps]
        return IN_CHUNKS[name](lambda keys: finish(q @ k[:, :, keys].mT, keep[..., keys]), v, 6)

    sites = check(attention, *on("cpp", *qkv(7), padding([7, 0], 7), dtype=dtype), train=False)
    assert any(site.rewritten for site in sites) == (steps in SCALED_SAFELY)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["running", "joined"])
def test_a_term_after_a_fill_is_merged_only_in_float32(name, dtype):
    def attention(q, k, v, keep):
        return IN_CHUNKS[name](lambda keys: scores(q, k[:, :, keys]).masked_fill(~keep[..., keys], -1e4) + 30, v, 6)

    sites = check(attention, *on("cpp", *qkv(7), padding([7, 0], 7), dtype=dtype), train=False)
    assert any(site.rewritten for site in sites) == (dtype == torch.float32)


@pytest.mark.parametrize("fill", [-1e6, -1e9])
@pytest.mark.parametrize("peak_comes_first", [False, True])
def test_a_fill_that_is_scaled_only_in_the_exponent(peak_comes_first, fill):
    """The maximum is of unscaled scores. It comes from each chunk, or from a pass over all keys."""

    def attention(q, k, v, keep):
        chunks = [slice(n, n + 6) for n in (0, 6)]
        blocks = [(q @ k[:, :, keys].mT).masked_fill(~keep[..., keys], fill) for keys in chunks]
        peak = top((q @ k.mT).masked_fill(~keep, fill)) if peak_comes_first else top(blocks[0])
        weights = [(s * 0.3 / 6**0.5 - peak * 0.3 / 6**0.5).exp() for s in blocks]
        return sum(e @ v[:, :, keys] for e, keys in zip(weights, chunks, strict=True)) / sum(map(total, weights))

    sites = check(attention, *qkv(7), padding([7, 0], 7), train=False)
    assert sites and not any(site.rewritten for site in sites)


IN_BITS = {
    "running": lambda scores_of, v: running_in_bits(scores_of, v, 8),
    "large_epsilon": lambda scores_of, v: STATES["large_epsilon_in_bits"](scores_of(slice(None)), v),
    "logsumexp": lambda scores_of, v: STATES["logsumexp_in_bits"](scores_of(slice(None)), v),
}


@pytest.mark.parametrize("fill", [-INF, -1e6])
@pytest.mark.parametrize("name", IN_BITS)
def test_exp2_scales_a_fill(name, fill):
    """Each chunk is reported by what stops it, and not by the chunks from which its maximum comes."""

    def attention(q, k, v, keep):
        return IN_BITS[name](lambda keys: scores(q, k[:, :, keys]).masked_fill(~keep[..., keys], fill), v)

    sites = check(attention, *qkv(), padding([7, 0 if fill > -INF else 15], N))
    assert sites and all(x.rewritten if fill == -INF else x.advice.startswith("mask with -inf") for x in sites)


def test_a_statistic_that_leaves_the_graph_may_be_merged_there():
    def attention(q, k, v, keep):
        return STATES["whole_state"](MASKED_THEN_SCALED["filled"](q @ k.mT, keep), v)

    (site,) = check(attention, *qkv(), padding([N, 0], N), train=False)
    assert not site.rewritten and site.advice == "scale the scores first, and apply the mask last"


@pytest.mark.parametrize("name", ["z_loss", "gated_by_logsumexp", "large_epsilon"])
def test_a_scaled_fill_does_not_matter_to_a_statistic_that_meets_no_other(name):
    def attention(q, k, v, keep):
        return STATES[name](MASKED_THEN_SCALED["filled"](q @ k.mT, keep), v)

    check_fused(attention, *qkv(), padding([N, 7], N))


@pytest.mark.parametrize("kernel", ["cpp", TRITON])
@pytest.mark.parametrize("size", [1e3, 1e7])
def test_a_running_softmax_of_huge_scores(size, kernel):
    def attention(q, k, v):
        return running(lambda keys: scores(q, k[:, :, keys]), v, 12)

    q, k, v = qkv(heads=1)
    check_fused(attention, *on(kernel, q * size, k, v), count=2, kernel=kernel, train=False)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_the_largest_score_is_the_maximum_that_half_precision_holds(compiler):
    q, k, v = on("cpp", *qkv(), dtype=torch.bfloat16)
    check_fused(causal(STATES["whole_state"]), q * 40, k, v, train=False, compiler=compiler)


def test_a_detached_statistic_passes_no_gradient_to_a_shift():
    check_fused(causal(lambda s, v: STATES["largest_of_each_head"](s - s.amax(-1, keepdim=True), v)), *qkv())


@pytest.mark.parametrize(
    ("detached", "dtype", "train", "kept"),
    [
        (True, torch.float32, True, True),
        (True, torch.float32, False, False),
        (False, torch.float32, True, False),
        (True, torch.bfloat16, True, False),
    ],
)
def test_a_small_epsilon_is_kept_where_it_reaches_a_gradient(detached, dtype, train, kept):
    """The scores share an offset, by which the epsilon's share in the temperature's gradient grows."""

    def attention(q, k, v, heat):
        return afterwards(1e-6, top if detached else lambda s: s.amax(-1, keepdim=True))(scores(q, k) * heat, v)

    q, k, v = qkv()
    q[..., 0] = k[..., 0] = 8 if dtype == torch.float32 else 1
    site = check_fused(attention, *on("cpp", q, k, v, torch.ones(4, 1, 1), dtype=dtype), train=train)
    assert ("also gives" in site.reason) == kept


@pytest.mark.parametrize("as_data", [False, True])
@pytest.mark.parametrize("detached", [False, True])
def test_a_maximum_among_added_fills(detached, as_data):
    """At -1e4, float32 holds the scores in steps of 0.001. These lie about ten steps apart."""

    def attention(q, k, v, mask):
        s = scores(q, k) + (mask.detach() if as_data else (mask < 0) * -1e4)
        return s.softmax(-1) @ v, (s.detach() if detached else s).amax(-1)

    q, k, v = qkv(4, dim=1, value_dim=8)
    mask = torch.tensor([0, -1e4]).view(2, 1, 1, 1).repeat(1, 1, 1, 4)
    (site,) = check(attention, q.sign(), torch.arange(4.0).view(4, 1).expand_as(k) * 0.04, v, mask)
    assert site.rewritten if detached else site.advice == "detach the maximum"


def test_values_that_come_after_the_statistics():
    def moved(q, k, v):
        peak = (s := scores(q, k)).amax(-1).detach()
        return s.softmax(-1) @ (v * 2).flip(-1), peak

    def from_the_maximum(q, k, v):
        return (s := scores(q, k)).softmax(-1) @ (v * top(s))

    def edited(q, k, v):
        v = v.clone()
        peak = (s := scores(q, k)).amax(-1).detach()
        return s.softmax(-1) @ v.mul_(2), peak

    check_fused(moved, *qkv())
    assert not any(site.rewritten for fn in (from_the_maximum, edited) for site in check(fn, *qkv()))


@pytest.mark.parametrize(("dim", "rewritten"), [(32, True), (128, False)])
def test_wide_heads_do_not_compute_their_scores_several_times(dim, rewritten):
    def attention(q, k, v):
        return (s := scores(q, k)).softmax(-1) @ v, (-s).amax(), (s / 2).logsumexp(-1)

    (site,) = check(attention, *qkv(256, dim=dim), train=False, force=False)
    assert site.rewritten == rewritten and "3 calls" in site.reason


@pytest.mark.parametrize("options", [{"force": False}, {"force": True}, {"kernel": "tiled"}], ids=str)
@pytest.mark.parametrize(("name", "rewritten"), [("large_epsilon", True), ("large_epsilon_and_a_live_maximum", False)])
def test_half_precision_keeps_a_maximum_with_a_gradient_as_written(name, rewritten, options):
    q, k, v = on("cpp", *qkv(256), dtype=torch.float16)
    (site,) = check(causal(STATES[name]), q * 4, k, v, **options)
    assert site.rewritten == rewritten and (rewritten or site.advice == "detach the maximum")


def test_a_state_is_verified():
    check_fused(causal(STATES["large_epsilon"]), *qkv(), verify=True)


def test_a_mask_behind_the_exponential_gives_an_empty_row_zeros():
    def attention(q, k, v, keep):
        e = torch.where(keep, (s := scores(q, k).masked_fill(~keep, -INF)).sub(top(s)).exp(), 0)
        return e @ v / (total(e) + 0.1)

    check_fused(attention, *qkv(), padding([0, 9], N))


def differential(pair):
    def attention(q, k, v, gain):
        i, j = grid(q, k)
        first, second = pair(scores(q, k).masked_fill(j > i, -INF).softmax(-1))
        return (first - gain.view(-1, 1, 1) * second) @ v[:, :2]

    return attention


PAIRS = {
    "selected": lambda w: ((pairs := w.view(w.size(0), 2, 2, *w.shape[2:]))[:, :, 0], pairs[:, :, 1]),
    "unbound": lambda w: w.unflatten(1, (2, 2)).unbind(1),
    "halves": lambda w: w.chunk(2, 1),
    "strided": lambda w: (w[:, ::2], w[:, 1::2]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PAIRS)
def test_a_difference_of_softmaxes(name, dynamic):
    site = check_fused(differential(PAIRS[name]), *qkv(), torch.rand(2), count=2, dynamic=dynamic)
    assert "one product for each softmax" in site.reason


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("gain", [0.5, 0.7, 0.9, 1.0, torch.tensor(1.0)], ids=repr)
def test_a_difference_cancels_what_the_values_have_in_common(gain, dtype):
    def attention(q, k, v):
        return (scores(q, k).softmax(-1) - gain * scores(q.flip(-1), k).softmax(-1)) @ v

    q, k, v = qkv(200)
    check_fused(attention, *on("cpp", q, k, v + 3, dtype=dtype), count=2)


@pytest.mark.parametrize(("rate", "training", "count"), [(0.5, False, 2), (0.0, True, 2), (1.0, True, 0)])
def test_only_an_idle_dropout_may_follow_a_difference(rate, training, count):
    def attention(q, k, v):
        return F.dropout(scores(q, k).softmax(-1) - 0.4 * scores(k, q).softmax(-1), rate, training) @ v

    assert sum(site.rewritten for site in check(attention, *qkv())) == count


@pytest.mark.parametrize("name", MIXES)
def test_mixes_of_the_same_scores(name):
    check_fused(causal(MIXES[name]), *qkv(), count=2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_blocks_under_one_softmax_with_steps_on_all_of_them(dynamic):
    def attention(q, k, v, registers, keep):
        s = torch.cat([q @ registers.mT, q @ k.mT], -1) * 0.25
        s.masked_fill_(~F.pad(keep, (registers.size(2), 0), value=True), -INF)
        return s.float().softmax(-1).to(v.dtype) @ torch.cat([registers, v], 2)

    check_fused(attention, *qkv(), torch.randn(2, 4, 5, 16), padding([0, 9], N), count=2, dynamic=dynamic, wide=False)


def with_joined_values(q, k, v):
    return torch.cat([scores(q, k), scores(q, -k)], -1).softmax(-1) @ torch.cat([v, v], 2)


def with_a_softmax_for_each_head(q, k, v):
    weights = scores(q, k).softmax(-1)
    return sum(weights[:, n] @ v[:, n] for n in range(2))


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.parametrize(
    ("fn", "edited", "order"), [(with_joined_values, 2, (1, 1)), (with_a_softmax_for_each_head, 1, (1, 2))]
)
def test_an_input_of_which_the_original_kept_a_copy_may_be_edited(fn, edited, order, compiler):
    def editing(attend):
        def call(*args):
            own = [x.transpose(*order).clone(memory_format=torch.contiguous_format).transpose(*order) for x in args]
            out = attend(*own)
            own[edited].mul_(3)
            return out

        return call

    sites = check(editing(fn), *qkv(heads=2), rewritten=editing(compiled(fn, compiler=compiler)))
    assert sites and all(site.rewritten for site in sites)


def test_dropout_over_blocks_keeps_its_distribution():
    def attention(q, k, v):
        weights = F.dropout(torch.cat([scores(q, k), scores(q, -k)], -1).softmax(-1), 0.5)
        return weights[..., :N] @ v + weights[..., N:] @ v

    q, k, v = qkv(batch=16)
    with attnrewrite.record() as report:
        sums = compiled(attention)(0 * q, k, torch.ones_like(v))
    assert [site.rewritten for site in report.sites] == [True, True]
    assert abs(sums.mean() - 1) < 0.02 and abs(sums[..., 0].var() * 2 * N - 1) < 0.15


def test_blocks_whose_weights_are_gathered_and_then_dropped():
    def attention(q, k, v):
        weights = torch.cat([scores(q, k), scores(q, -k)], -1).softmax(-1)
        out = weights[..., :N] @ v
        out += weights[..., N:] @ v.flip(2)
        q.new_zeros(2, 4, N, 5)[:] = weights[..., 3:8]
        return out

    check_fused(attention, *qkv(), count=2)


def test_a_result_that_is_reshaped_in_place():
    def attention(q, k, v):
        out = scores(q, k).softmax(-1) @ v
        out.unsqueeze_(2)
        return out * 2, out

    check_fused(attention, *qkv())


@pytest.mark.parametrize("kernel", ["cpp", TRITON])
def test_scores_that_are_made_finite(kernel):
    def attention(q, k, v):
        return (scores(q, k).nan_to_num() + torch.full((N, N), -INF, device=q.device).triu(1)).softmax(-1) @ v

    q, k, v = qkv(heads=1)
    check_fused(attention, *on(kernel, q, k, v), kernel=kernel)
    q[0, 0, 5, 0], k[1, 0, 3, 0] = torch.nan, INF
    check_fused(attention, *on(kernel, q, k, v), kernel=kernel, train=False)


def test_a_row_of_the_weights_is_computed_again():
    site = check_fused(causal(lambda s, v: ((w := s.softmax(-1)) @ v, w[:, :, -1, 1:].mean(1))), *qkv())
    assert "computed on their own" in site.reason


def test_an_identity_that_gains_nothing_is_taken_back():
    graphs, fn = [], differential(PAIRS["halves"])
    options = {"force": False, "exclude": ["sdpa"], "compiler": lambda graph, _: graphs.append(graph) or graph}
    sites = check(fn, *qkv(), torch.rand(2), **options)
    assert [site.reason[:16] for site in sites] == ["no gain expected"]
    assert sum("softmax" in str(node.target) for node in graphs[0].graph.nodes) == 1
