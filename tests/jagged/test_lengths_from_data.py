"""Padded lengths from `.item()`, and an unpad that reads its own total."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import attnrewrite
from tests.helpers import INF, check, check_fused, check_left_alone, compiled
from tests.jagged import programs as p

LENGTHS = [24, 0, 7, 1, 18]
OTHER_LENGTHS = [3, 40, 2, 4, 1]


def inputs(lengths=LENGTHS, strays=0):
    return *p.tokens(sum(lengths) + strays), p.offsets_of(lengths)


whole = partial(compiled, fullgraph=True, compiler="aot_eager")


def exported(fn, *args):
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, q, k, v, offsets: fn(q, k, v, offsets)})
    return attnrewrite.rewrite(torch.export.export(module(), args), options={"force": True, "strict": True})


def longest(offsets):
    length = offsets.diff().max().item()
    torch._check(length > 0)
    return length


def hstu(q, k, v, offsets, spelling="fbgemm"):
    return p.hstu(longest(offsets), 0.3, q, k, v, offsets, spelling=spelling)


def masked_softmax(scores, offsets):
    return scores.masked_fill(~p.is_real(offsets, scores.size(-1))[:, None, None], -INF).softmax(-1)


@pytest.mark.parametrize("spelling", ["fbgemm", "gather"])
def test_one_graph_serves_every_longest_length(spelling):
    def f(*args):
        return hstu(*args, spelling)

    rewritten = whole(f)
    site = check_fused(f, *inputs(), rewritten=rewritten, wide=False)
    assert site.mask.startswith("jagged") and "stay" not in site.reason and site.shape is None
    with torch.compiler.set_stance("fail_on_recompile"):
        check(f, *inputs(OTHER_LENGTHS), rewritten=rewritten, wide=False)


def test_a_longest_length_of_one_on_each_kernel(kernel, device):
    def f(q, k, v, offsets):
        return p.around(masked_softmax, longest(offsets))(q, k, v, offsets)

    rewritten = whole(f, kernel=kernel)
    for lengths in ([1, 1, 1], [1, 0, 2]):
        assert check(f, *(x.to(device) for x in inputs(lengths)), rewritten=rewritten)[0].kernel == kernel


def test_inductor():
    check_fused(hstu, *inputs(), rewritten=whole(hstu, compiler="inductor"), wide=False, train=False)


def test_a_stored_program(tmp_path):
    def f(*args):
        return hstu(*args, "gather")

    with attnrewrite.record() as report:
        torch.export.save(exported(f, *inputs()), tmp_path / "ranker.pt2")
    assert [site.rewritten for site in report.sites] == [True]
    loaded = torch.export.load(tmp_path / "ranker.pt2").module()
    for rewritten in (loaded, torch.compile(lambda *args: loaded(*args), backend="aot_eager", fullgraph=True)):
        check(f, *inputs(OTHER_LENGTHS), rewritten=rewritten, wide=False)


@pytest.mark.parametrize("kernel", ["sdpa", "cpp", "tiled"])
def test_a_batch_that_is_cut_to_its_longest_sequence(kernel):
    def f(q, k, v, offsets):
        length = longest(offsets)
        torch._check(length <= 32)
        q, k, v = (x[:, :, :length] for x in (q, k, v))
        return masked_softmax(q @ k.mT / 4, offsets) @ v

    rewritten = whole(f, kernel=kernel)
    for lengths in ([20, 3], [1, 1], [5, 32]):
        assert check(f, *torch.randn(3, 2, 2, 32, 16), p.offsets_of(lengths), rewritten=rewritten)[0].rewritten


def test_a_length_that_may_be_zero_is_left_alone():
    def f(q, k, v, offsets):
        return p.around(masked_softmax, offsets.diff().max().item(), *p.SPELLINGS["fbgemm"])(q, k, v, offsets)

    check_left_alone(f, *inputs([4, 2]), rewritten=whole(f), wide=False, because="torch._check(length > 0)")


def test_a_head_size_from_data_is_left_alone():
    def f(q, k, v, offsets):
        size = longest(offsets)
        torch._check(size <= 16)
        return (q[..., :size] @ k[..., :size].mT).softmax(-1) @ v

    check_left_alone(f, *inputs([4, 9]), rewritten=whole(f), because="depends on data")


def without_a_total(q, k, v, offsets):
    q, k, v = (p.pad_by_fbgemm(x, offsets, 20).transpose(1, 2) for x in (q, k, v))
    return torch.ops.fbgemm.dense_to_jagged((F.silu(q @ k.mT) @ v).transpose(1, 2).flatten(2), [offsets])[0]


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor", "export"])
def test_an_unpad_without_a_total_ends_at_the_last_offset(compiler):
    with attnrewrite.record() as report:
        if compiler == "export":
            rewritten = exported(without_a_total, *inputs()).module()
        else:
            rewritten = whole(without_a_total, compiler=compiler)
        for args in (inputs(), inputs([3, 9, 2, 4, 1], strays=31)):
            check(without_a_total, *args, rewritten=rewritten, wide=False)
    assert [site.mask == "jagged" and "stay" not in site.reason for site in report.sites] == [True]


def test_a_total_that_the_model_fixes_later():
    def f(q, k, v, offsets):
        return without_a_total(q, k, v, offsets) * v.flatten(1)

    assert "stay" not in check_fused(f, *inputs(), rewritten=whole(f, dynamic=True), wide=False).reason


def test_an_unpad_without_a_total_by_other_offsets_stays():
    def f(q, k, v, offsets):
        out = p.around(lambda s, _: F.silu(s), 24, p.pad_by_fbgemm, lambda x, *_: x)(q, k, v, offsets)
        return torch.ops.fbgemm.dense_to_jagged(out.flatten(2), [offsets * 2])[0]

    assert "queries stay padded" in check_fused(f, *inputs(), rewritten=whole(f), wide=False, train=False).reason


def test_a_direct_call():
    def f(q, k, v, offsets):
        return attnrewrite.functional.hstu_attention(longest(offsets), 0.3, q, k, v, offsets, max_attn_len=9)

    check(f, *inputs(), rewritten=whole(f), wide=False)


def test_an_unpad_gets_no_total_unless_its_site_is_fused():
    rewritten = whole(without_a_total, kernel="sdpa")
    assert not check(without_a_total, *inputs(strays=3), rewritten=rewritten, wide=False)[0].rewritten
