"""That tiles are really skipped, and the pieces that only a long or large input would reach."""

import pytest
import torch

from attnrewrite.kernels.triton import launch
from attnrewrite.kernels.triton.tile_map import visiting_order
from tests.helpers import TRITON_DEVICE, check_fused, compiled, needs_triton, padding, qkv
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


@pytest.mark.parametrize(("own", "other"), [(64, 64), (128, 32), (16, 128)])
def test_visiting_order(own, other):
    lengths = 130, 64 * 150 - 9  # more tiles than one chunk holds
    cells = torch.randint(3, (2, 1, 3, 150), dtype=torch.int8)
    order = visiting_order(cells.to(TRITON_DEVICE), lengths, own, other).cpu()
    pairs = cells.repeat_interleave(64, 2).repeat_interleave(64, 3)[..., : lengths[0], : lengths[1]]
    for batch in range(2):
        for block, rows in enumerate(pairs[batch, 0].split(own)):
            tiles = rows.split(other, 1)
            kinds = [2 if (x == 2).all() and x.size(1) == other else int(x.any()) for x in tiles]
            by_kind = sorted(range(len(tiles)), key=lambda n: -kinds[n])
            assert order[batch, 0, block].tolist() == [kinds.count(2), len(kinds) - kinds.count(0), *by_kind]


def test_64_bit_offsets(monkeypatch):
    monkeypatch.setattr(launch, "needs_wide_offsets", lambda tensors: True)
    fn, args = build("learned_bias", device=TRITON_DEVICE)
    check_fused(fn, *args, kernel="triton")


def test_a_tile_too_large_for_the_device_gives_way_to_a_smaller_one(monkeypatch):
    from triton.runtime.errors import OutOfResources

    run, refused = launch.run, []

    def cramped(kernel, programs, *arguments, **options):
        if arguments[-3] > 32:
            refused.append(kernel)
            raise OutOfResources(2, 1, "shared memory")
        run(kernel, programs, *arguments, **options)

    monkeypatch.setattr(launch, "run", cramped)
    fn, args = build("padding_as_data", device=TRITON_DEVICE)
    check_fused(fn, *args, kernel="triton")
    launch._kernels.cache_clear()
    assert len(set(refused)) == 3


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
