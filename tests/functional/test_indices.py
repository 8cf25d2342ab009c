"""An index of a `mask_mod` that is out of range raises exactly where plain code raises."""

from functools import partial

import pytest
import torch

from attnrewrite.functional import attention, index_checks, mask_mods
from tests.functional.test_attention import compare, offsets, plain, tensors

PLACES, STARTS = torch.tensor([3, 0, 9, 4, 4, 1, 12, 7, 2]), torch.tensor([0, 20, 5])
INDICES = {
    "shifted": lambda b, h, i, j: j + 2,
    "negative": lambda b, h, i, j: -2 * i,
    "distance": lambda b, h, i, j: i - j - h,
    "buckets": lambda b, h, i, j: (i - j).abs() // 2,
    "folded": lambda b, h, i, j: 2 * (i - j).abs() - 18,
    "loaded": lambda b, h, i, j: PLACES[j],
    "from a start": lambda b, h, i, j: STARTS[b] + i,
    "loaded distance": lambda b, h, i, j: (PLACES[i] - PLACES[j]).clamp(min=-3),
    "product": lambda b, h, i, j: i * j % 11,
    "guarded": lambda b, h, i, j: torch.where(i > j, i - j, 0),
    "cancelling": lambda b, h, i, j: i - i // 4 * 4 + j * 0,
}


def raises(call):
    try:
        call()
    except IndexError:
        return True
    return False


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", INDICES)
def test_the_shortest_table(name, packed, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "tiled")
    monkeypatch.setattr(mask_mods, "stored", None)
    monkeypatch.setattr(index_checks, "BLOCK_ELEMENTS", 40)
    packing = {"cu_seqlens_q": offsets([6, 0, 3]), "cu_seqlens_k": offsets([2, 8, 5])} if packed else {}
    args = tensors([9], [15]) if packed else tensors([3, 9])
    if packed:
        packing |= {"max_seqlen_q": 9, "max_seqlen_k": 9}

    def options(length):
        table = torch.arange(length) % 3 > 0
        return {"mask_mod": lambda b, h, i, j: table[INDICES[name](b, h, i, j) + 0 * (i + j)], **packing}

    length = next(n for n in range(1, 99) if not raises(partial(plain, *args, **options(n))))
    compare(args, **options(length))
    with pytest.raises(IndexError, match="mask_mod indexes dimension 0"):
        attention(*args, **options(length - 1))


def test_a_position_in_a_packed_sequence():
    table, args = torch.rand(2, 6) < 0.7, tensors([10])
    compare(args, mask_mod=lambda b, h, i, j: table[b, j], cu_seqlens_q=offsets([6, 4]))
    with pytest.raises(IndexError, match="dimension 1"):
        attention(*args, mask_mod=lambda b, h, i, j: table[b, j], cu_seqlens_q=offsets([3, 7]))


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("attnrewrite", False)])
def test_compiled_code_asserts(backend, dynamic):
    def layer(q, k, v, table, places, fn=attention):
        return fn(q, k, v, mask_mod=lambda b, h, i, j: table[places[i] - j])

    rewritten, args = torch.compile(layer, backend=backend, dynamic=dynamic, fullgraph=True), tensors([2, 9])
    table = torch.arange(13) % 3 > 0
    torch.testing.assert_close(rewritten(*args, table, PLACES), layer(*args, table, PLACES, plain))
    with pytest.raises(RuntimeError, match="out of range"):
        rewritten(*args, table, PLACES + 1)


def test_what_the_ranges_prove_is_not_checked(monkeypatch):
    monkeypatch.setattr(index_checks, "_values", None)
    table = torch.arange(9) % 3 > 0
    compare(tensors([2, 9]), mask_mod=lambda b, h, i, j: table[i - j] | table[PLACES[j] % 9] | table[(i - j).abs()])


@pytest.mark.gpu
def test_the_host_does_not_wait():
    table, places, args = torch.ones(13, device="cuda") > 0, PLACES.cuda(), tensors([2, 9], device="cuda")
    call = partial(attention, *args, mask_mod=lambda b, h, i, j: table[places[i] - j])
    call()
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
