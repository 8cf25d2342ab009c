"""That tiles are really skipped, and the pieces that only a long or large input would reach."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from attnrewrite.kernels.triton import layout, scheme
from attnrewrite.kernels.triton.architectures import new_draft
from attnrewrite.kernels.triton.copies import readable
from attnrewrite.kernels.triton.launch import KernelDraft
from attnrewrite.kernels.triton.skipping.tile_map import tile_map
from attnrewrite.kernels.triton.skipping.walk import choose_walks
from attnrewrite.runtime.faults import Rejected
from attnrewrite.runtime.plans import Draft
from attnrewrite.spec import AttentionSpec, Operands
from attnrewrite.spec import algebra as al
from attnrewrite.spec.expr import KEY, QUERY, SCORE, const, load
from tests.helpers import (
    TRITON_DEVICE,
    check_fused,
    compiled,
    forget_plans,
    needs_triton,
    padding,
    qkv,
    refusing,
    results,
)
from tests.kernels.cases import added, build, masked_by

pytestmark = needs_triton
KEEP = padding([128], 384)


@pytest.mark.parametrize(
    ("fn", "extra"),
    [
        (masked_by(lambda i, j: j <= i), ()),
        (masked_by(lambda i, j: j <= i, fill=-1e4), ()),
        (masked_by(lambda i, j: j // 128 == i // 128), ()),
        (masked_by(lambda i, j, keep: keep), (KEEP,)),
        (added, (~KEEP * -1e4,)),
    ],
)
def test_empty_tiles_are_never_read(fn, extra):
    q, k, v, *extra = (x.to(TRITON_DEVICE) for x in (*qkv(128, 384, heads=1, batch=1), *extra))
    poisoned = v.clone()
    poisoned[:, :, 128:] = torch.nan
    out = compiled(fn, kernel="triton")(q.requires_grad_(), k, poisoned, *extra)
    want = fn(q, k, v, *extra)
    torch.testing.assert_close(out, want, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), q)[0] for x in (out, want)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("pitch", [64 * 67, 64 * 67 + 1], ids=["by_words", "by_pairs"])
def test_the_tile_map_lists_cells_by_kind(pitch):
    lengths = 130, 64 * 67 - 9  # more cells than one group holds
    cells = torch.randint(3, (3, 67)).repeat_interleave(64, 0).repeat_interleave(64, 1)[: lengths[0], : lengths[1]]
    keep = (cells == 2) | ((cells == 1) & (torch.rand(lengths) < 0.5))
    q, k, v, on_device = (x.to(TRITON_DEVICE) for x in (*qkv(*lengths, heads=1, batch=1), keep))
    on_device = on_device.new_ones(lengths[0], pitch)[:, : lengths[1]].copy_(on_device)
    spec = AttentionSpec(SCORE, load(0, "bool", (QUERY, KEY)))
    listings = tile_map(spec, Operands(q, k, v, None, [on_device], []))
    for listing, pairs in zip(listings, (keep, keep.T), strict=True):
        for line, rows in zip(listing[0, 0].tolist(), pairs.split(64), strict=True):
            kinds = [2 if x.all() and x.size(1) == 64 else int(x.any()) for x in rows.split(64, 1)]
            by_kind = sorted(range(len(kinds)), key=lambda n: -kinds[n])
            live = len(kinds) - kinds.count(0)
            assert line[: 2 + live] == [kinds.count(2), live, *by_kind[:live]]


@pytest.mark.parametrize("last_wave", [0, 1, 2, 7])
def test_waves_cover_every_head_once(last_wave, monkeypatch):
    monkeypatch.setattr(scheme, "WAVE_BYTES", 20_000)  # waves of three
    monkeypatch.setattr(scheme, "LAST_WAVE_ROWS", dict.fromkeys(scheme.LAST_WAVE_ROWS, 65 * last_wave))
    monkeypatch.setattr(scheme, "multiprocessors", lambda device: 1)
    q, k, v = (x.to(TRITON_DEVICE) for x in qkv(65, heads=7, batch=1))
    check_fused(masked_by(lambda i, j: j <= i), q, k, v, kernel="triton")


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_lies_past_a_row_of_a_bias_has_no_effect(dynamic):
    bias = torch.randn(144, 144).index_fill(1, torch.arange(133, 144), torch.nan)
    args = [x.to(TRITON_DEVICE, torch.float16) for x in (*qkv(70, 133, heads=1, batch=1), bias)]

    def f(q, k, v, bias):
        return added(q, k, v, bias[: q.size(2), : k.size(2)])

    check_fused(f, *args, kernel="triton", dynamic=dynamic)


def test_64_bit_offsets(monkeypatch):
    monkeypatch.setattr(layout, "needs_wide_offsets", lambda tensors: True)
    fn, args = build("learned_bias", device=TRITON_DEVICE)
    check_fused(fn, *args, kernel="triton")


def test_a_tile_too_large_for_the_device_gives_way_to_a_smaller_one(monkeypatch):
    def is_large(launch):
        return launch.arguments.get("OWN", 0) > 32 and not refused.append(launch.function)

    refused = []
    refusing(monkeypatch, is_large, Rejected("too large"))
    fn, args = build("padding_as_data", torch.float16, TRITON_DEVICE)
    check_fused(fn, *args, kernel="triton")
    assert len(set(refused)) == 3


def test_a_plan_serves_only_tensors_of_its_layout():
    fn = masked_by(lambda i, j, keep: keep)
    rewritten = compiled(fn, kernel="triton", dynamic=True)
    for length, offset in [(144, 0), (144, 0), (144, 1), (131, 0), (144, 0)]:
        q, k, v = (x.to(TRITON_DEVICE, torch.float16) for x in qkv(length, heads=1, batch=1))
        keep = (torch.rand(offset + length * length, device=TRITON_DEVICE) < 0.5)[offset:].view(length, length)
        k = torch.cat([k.new_zeros(offset), k.flatten()])[offset:].view(k.shape)
        torch.testing.assert_close(rewritten(q, k, v, keep), fn(q, k, v, keep), atol=4e-3, rtol=0)


@needs_triton
def test_a_copy_for_alignment_keeps_broadcast_axes_unexpanded():
    x = torch.randn(1, 2, 9, 20).expand(32, -1, -1, -1)
    draft = new_draft([x], x.device, False)
    copy = readable(*draft.arguments)
    (copy,) = draft.finish(draft._steps, [copy])(x)
    assert torch.equal(copy, torch.nn.functional.pad(x, (0, 4)))
    assert copy.untyped_storage().nbytes() == 2 * 9 * 24 * 4
    (one_row,) = Draft([torch.randn(1, 2, 64, 1).mT], x.device).arguments
    assert readable(one_row) is one_row


@pytest.mark.gpu
def test_a_plan_runs_in_a_new_thread(monkeypatch):
    monkeypatch.setattr(scheme, "MIN_SCORES_FOR_TMA", 0)
    fn, args = build("causal", torch.float16, "cuda")
    rewritten = compiled(fn, kernel="triton")
    want = rewritten(*args)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(rewritten, *args).result(), want)


def test_small_gradients_survive_float16():
    def f(q, k, v):
        return ((q * 128**-0.5) @ k.mT).softmax(-1) @ v

    def query_grad(fn, dtype):
        q, k, v, upstream = (x.to(TRITON_DEVICE, dtype) for x in values)
        return torch.autograd.grad(fn(q.requires_grad_(), k, v), q, upstream)[0].double()

    values = [x.half() for x in (*qkv(32, 512, dim=128, heads=1, batch=1), torch.randn(1, 1, 32, 128) * 1e-3)]
    exact = query_grad(f, torch.float64)
    ours, eager = (query_grad(fn, torch.float16) - exact for fn in (compiled(f, kernel="triton"), f))
    assert ours.norm() <= 2 * eager.norm()


@pytest.mark.parametrize("shape", [(), (4, 1, 1), (40,)], ids=str)
def test_the_gradient_of_a_scale_is_free_of_the_outputs_rounding(shape):
    def f(q, k, v, temperature):
        return (q @ k.mT / temperature).softmax(-1) @ v

    q, k, v = qkv(40)
    v += 30  # so that the output is coarsely rounded
    args = [x.to(TRITON_DEVICE, torch.float16) for x in (q, k, v, torch.full(shape, 2.0))]
    ours, exact = results(compiled(f, kernel="triton"), args, True)[-1], results(f, args, True, torch.float64)[-1]
    assert (ours - exact).norm() < 2e-3 * exact.norm()


def test_making_a_plan_keeps_no_tensor_alive(monkeypatch):
    monkeypatch.setattr(KernelDraft, "_by_triton", lambda *_: "pass")  # Triton's interpreter keeps them itself
    fn, args = build("padding_as_data", device=TRITON_DEVICE)
    rewritten = compiled(fn, kernel="triton")
    results(rewritten, args, True)
    forget_plans()
    gc.disable()
    try:
        copies = [x.clone() for x in args]
        alive = [weakref.ref(x.untyped_storage()) for x in (*copies, *results(rewritten, copies, True))]
        del copies
        assert not any(storage() is not None for storage in alive)
    finally:
        gc.enable()


@pytest.mark.parametrize(("layers", "train", "operators"), [(1, False, 0), (1, True, 1), (2, False, 1)])
def test_a_tile_map_is_an_operator_only_if_it_is_shared(layers, train, operators):
    def model(q, k, v, keep):
        for _ in range(layers):
            q = added(q, k, v, torch.where(keep, 0.0, -1e4))
        return q

    seen, args = [], [x.to(TRITON_DEVICE) for x in (*qkv(20, 140, heads=1), padding([140, 30], 140))]
    options = {"post_grad_custom_post_pass": lambda graph: seen.extend(str(x.target) for x in graph.nodes)}
    check_fused(model, *args, kernel="triton", compiler="inductor", train=train, count=layers, **options)
    assert seen.count("attnrewrite.tile_map.default") == operators


def test_a_strided_video_gets_boxes_of_its_own_grid_that_pair_within_a_stride():
    def on_axis(step, size, window, stride):
        own, other = (al.mod(al.floordiv(x, const(step)), const(size)) for x in (QUERY, KEY))
        leader = al.add(al.mul(al.floordiv(own, const(stride)), const(stride)), const(stride // 2 - window // 2))
        offset = al.sub(other, al.clamp(leader, const(0), const(size - window)))
        return al.and_(al.le(const(0), offset), al.lt(offset, const(window)))

    mask = al.and_(on_axis(3840, 30, 18, 16), on_axis(80, 48, 24, 8), on_axis(1, 80, 24, 8))
    for walk in choose_walks(mask, (115200, 115200)):
        assert (walk.grid.shape, walk.box, walk.paired) == ((30, 48, 80), (1, 8, 8), 0)


@pytest.mark.parametrize(
    ("order", "folds"),
    [((0, 1, 2, 3), True), ((0, 2, 1, 3), True), ((2, 0, 1, 3), True), ((1, 0, 2, 3), False)],
)
def test_batch_and_heads_share_an_axis_only_if_a_sample_is_whole_heads_apart(order, folds):
    shape = 3, 2, 128, 64
    x = torch.empty([shape[n] for n in order]).movedim((0, 1, 2, 3), order)
    with Draft([x], x.device, True) as draft:
        assert layout.can_fold_heads(draft.arguments[0]) == folds
