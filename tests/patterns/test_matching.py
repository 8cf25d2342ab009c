"""Spellings that must be found, what is read off them, and look-alikes that must be left alone."""

import pytest
import torch
import torch.nn.functional as F

from attnrewrite.kernels import TILED
from tests.helpers import INF, check, check_fused, check_left_alone, grid, padding, qkv, scores
from tests.patterns import programs

USUAL = {"shape": (2, 2, 3, 6, 9, 4, 6), "repeats": ("interleaved",) * 2, "first": "matmul", "steps": (), "seed": 0}
USUAL |= {"normaliser": "softmax", "afterwards": (), "second": "matmul"}
BLOCKED = {
    ("second", "weights_returned"): "needed outside",
    ("second", "summed_over_heads"): "not the keys",
    ("steps", "column_maximum"): "exactly the keys",
    ("steps", "scrambled"): "",
    ("steps", "reversed"): "",
    ("steps", "running_sum"): "`cumsum` at",
    ("steps", "detached"): "stops the gradient",
    ("steps", "partly_overwritten"): "overwrites a part",
    ("normaliser", "over_queries"): "exactly the keys",
    ("normaliser", "over_heads"): "exactly the keys",
    ("normaliser", "over_the_matrix"): "exactly the keys",
    ("normaliser", "sum_of_columns"): "exactly the keys",
    ("normaliser", "sink_kept"): "cuts the scores",
    ("afterwards", "squared"): "`mul` at",
    ("afterwards", "shifted"): "`add` at",
    ("afterwards", "detached"): "`detach` at",
}
TABLES = {"first": programs.FIRST, "second": programs.SECOND, "steps": programs.STEPS}
TABLES |= {"normaliser": programs.NORMALISERS, "afterwards": programs.AFTERWARDS}


def program(**changes):
    chosen = programs.Program(**USUAL | changes)
    return chosen.function(), *chosen.arguments()


@pytest.mark.parametrize(("part", "name"), [(part, name) for part, table in TABLES.items() for name in table])
def test_each_part_alone(part, name):
    case = program(**{part: (name,) if part in ("steps", "afterwards") else name})
    if name == "custom_with_another_gradient":
        assert not any(site.rewritten for site in check(*case))
    elif (part, name) not in BLOCKED:
        check_fused(*case, count=2 if name in ("two_values", "over_row_sums") else 1)
    else:
        check_left_alone(*case, because=BLOCKED[part, name])


@pytest.mark.parametrize("keep", programs.KEEPS)
def test_each_mask(keep):
    site = check_fused(*program(steps=((keep, "masked_fill", -1e9),)))
    assert ("data" in site.mask) == (keep.startswith("data") or keep == "sign_of_bias")


@pytest.mark.parametrize("fill", [-INF, -1e4])
@pytest.mark.parametrize("masking", programs.MASKINGS)
def test_each_way_to_apply_a_mask(masking, fill):
    case = program(steps=(("causal", masking, fill),))
    if masking == "mask_edited_afterwards":
        check_left_alone(*case, because="overwrites an input")
    else:
        assert check_fused(*case).mask == "causal"


@pytest.mark.parametrize(
    ("keep", "words"),
    [
        (lambda i, j: i >= j, "causal"),
        (lambda i, j: j - 5 < i, "causal, offset 4"),
        (lambda i, j: (j <= i) & (j > i - 8), "causal window of 8"),
        (lambda i, j: ~((i - j).abs() > 3), "band -3 <= j - i <= 3"),
        (lambda i, j: (i // 4 == j // 4) & (i >= j), "causal & chunks of 4"),
        (lambda i, j: (i % 4 == j % 3) & (i >= j), "causal & formula: (i % 4) == (j % 3)"),
        (lambda i, j: i + j >= 0, "none"),
    ],
)
def test_index_masks_become_formulas(keep, words):
    site = check_fused(lambda q, k, v: torch.where(keep(*grid(q, k)), scores(q, k), -INF).softmax(-1) @ v, *qkv())
    assert site.mask == words


@pytest.fixture
def calls(monkeypatch):
    """What reaches the tiled kernel at run time."""
    seen, forward = [], TILED.forward
    monkeypatch.setattr(
        TILED, "forward", lambda call, out, stats: (seen.append((call, out)), forward(call, out, stats))
    )
    return seen


@pytest.mark.parametrize("repeat", programs.REPEATS)
def test_repeated_heads_are_not_copied(repeat, calls):
    check_fused(*program(repeats=(repeat, repeat)), kernel="tiled")
    assert [x.size(1) for x in calls[0][0].operands[:3]] == [6, 2, 2]


def test_the_output_is_written_as_its_consumer_wants_it(calls):
    check_fused(*program(second="merged_heads"), kernel="tiled")
    check_fused(*program(second="viewed_afterwards"), kernel="tiled")
    assert calls[0][1].transpose(1, 2).is_contiguous() and calls[1][1].is_contiguous()


def test_upcasts_are_left_to_the_kernel(calls):
    def f(q, k, v):
        return (q.float() * 0.25 @ k.float().mT).softmax(-1).to(v.dtype) @ v

    check_fused(f, *(x.bfloat16() for x in qkv()), kernel="tiled")
    assert calls[0][0].operands.q.dtype == torch.bfloat16


def test_the_lowest_float_above_the_diagonal_is_plain_causal():
    def f(q, k, v):
        return (scores(q, k) + torch.full((24, 24), -3e38).triu(1)).softmax(-1) @ v

    assert "dense and causal" in check_fused(f, *qkv()).reason


def test_two_and_six_axes():
    def f(q, k, v):
        return scores(q, k).softmax(-1) @ v

    check_fused(f, *(x[0, 0] for x in qkv()))
    check_fused(f, torch.randn(2, 3, 2, 2, 5, 8), torch.randn(2, 1, 2, 1, 7, 8), torch.randn(2, 3, 2, 1, 7, 4))


def test_keys_on_a_grid():
    def f(q, k, v, rows, columns):
        s = torch.einsum("bxyd,buvd->bxyuv", q, k) + rows[:, None, :, None] + columns[:, None]
        return torch.einsum("bxyj,bjd->bxyd", s.flatten(3).softmax(-1), v.flatten(1, 2))

    check_fused(f, *(torch.randn(2, 3, 5, 4) for _ in range(3)), torch.randn(3, 3), torch.randn(5, 5))


def test_an_index_out_of_range_still_raises():
    def f(q, k, v, table):
        i, j = grid(q, k)
        return (scores(q, k) + table[i + j]).softmax(-1) @ v

    check_fused(f, *qkv(), torch.randn(47))
    with pytest.raises(IndexError):
        check(f, *qkv(), torch.randn(46))


def test_masks_that_float32_would_get_wrong():
    def f(q, k, v):
        i, j = grid(q, k)
        keep = ((i * 100 + 250).bfloat16() >= (j * 100 + 251).bfloat16()) | ((i.double() + 1e-9) < j.double() * 0.1)
        return scores(q, k).masked_fill(~keep & (j > 0), -INF).softmax(-1) @ v

    check_fused(f, *qkv())


@pytest.mark.parametrize(
    ("fn", "because"),
    [
        (lambda q, k, v: torch.where((s := scores(q, k)) > 0, s, -9.0).softmax(-1) @ v, "decision"),
        (lambda q, k, v: scores(q, k).half().float().softmax(-1) @ v, "torch.float16"),
        (lambda q, k, v: scores(q.double(), k.double()).softmax(-1) @ v.double(), "torch.float64"),
        (lambda q, k, v: scores(q[:0], k[:0]).softmax(-1) @ v[:0], "empty"),
        (lambda q, k, v: torch.einsum("bhij,hg->bgij", scores(q, k), v[0, :, 0, :4]).softmax(-1) @ v, "einsum"),
        (lambda q, k, v: F.dropout(scores(q, k), 0.0).softmax(-1)[..., :9] @ v[:, :, :9], "cuts the scores"),
    ],
)
def test_look_alikes(fn, because):
    check_left_alone(fn, *qkv(), because=because, wide=False)


def test_a_key_overwritten_between_the_products():
    def f(q, k, v):
        k = k.clone()
        weights = scores(q, k).softmax(-1)
        k.zero_()
        return weights @ v + k

    check_left_alone(f, *qkv(), because="`zero_` at", train=False)


def test_scores_that_feed_the_next_layer():
    def f(q, k, v, keep):
        earlier = scores(q, k).masked_fill(~keep, -1e4)
        q = earlier.softmax(-1) @ v
        return (scores(q, k) + earlier).softmax(-1) @ v

    assert not check(f, *qkv(), padding([24, 9], 24))[0].rewritten


def test_weights_that_are_computed_on_and_dropped():
    def layer(q, k, v):
        weights = scores(q, k).softmax(-1)
        return weights @ v + weights.new_ones(weights.size(-1), 1), weights.mean(1)

    check_fused(lambda *args: layer(*args)[0], *qkv(), dynamic=True)


def test_a_gated_mlp_is_no_attention():
    up, down = torch.nn.Parameter(torch.randn(16, 32)), torch.nn.Parameter(torch.randn(32, 16))
    assert check(lambda x: F.silu(x @ up) @ down, torch.randn(2, 9, 16), wide=False) == []


def test_products_that_write_into_a_buffer():
    def second(q, k, v, buffer):
        torch.matmul(scores(q, k).softmax(-1), v, out=buffer)
        return buffer

    def first(q, k, v, buffer):
        return torch.matmul(q, k.mT, out=buffer).softmax(-1) @ v, buffer

    def first_in_place(q, k, v, buffer):
        buffer[0].baddbmm_(q[0], k[0].mT, beta=0)
        return buffer.mul(0).add(1), buffer[0].softmax(-1) @ v[0]

    for fn in (second, first, first_in_place):
        assert not any(x.rewritten for x in check(fn, *qkv(16), torch.zeros(2, 4, 16, 16), train=False))


def test_interleaved_sites():
    def f(q, k, v, first, second):
        s = scores(q, k)
        early = s.masked_fill(~first, -INF).softmax(-1) @ v
        other = scores(k, q).masked_fill(~second, -INF).softmax(-1) @ v
        return early, other, s.masked_fill(~second, -INF).softmax(-1) @ v

    check_fused(f, *qkv(), padding([24, 9], 24), padding([3, 20], 24), count=3)


def test_a_dynamic_size_that_later_code_fixes():
    check_fused(lambda q, k, v: (scores(q, k).softmax(-1) @ v).reshape(2, 4, 24, 16), *qkv(), dynamic=True)


@pytest.mark.parametrize(
    "part", [{"normaliser": "flattened"}, {"first": "baddbmm"}, {"first": "folded", "second": "folded"}]
)
def test_dynamic_shapes_passed_whole(part):
    check_fused(*program(**part), dynamic=True)


def test_scores_in_the_place_of_the_sink():
    def f(q, k, v, logits):
        return torch.cat([logits, scores(q, k[:, :, :1])], -1).softmax(-1)[..., :-1] @ v

    check_left_alone(f, *qkv(), torch.randn(2, 4, 24, 24), because="does not pass the scores on")


@pytest.mark.parametrize("step", [lambda s, bias: s + bias, lambda s, bias: s.masked_fill(bias > 0, -3e38)])
def test_a_shift_that_lifts_a_row_of_fills(step):
    def f(q, k, v, keep, bias):
        s = scores(q, k).masked_fill(~keep, -3e38)
        return step(s - s.amax(-1, keepdim=True), bias).softmax(-1) @ v

    check(f, *qkv(), padding([24, 0], 24), torch.randn(24, 24), train=False)
