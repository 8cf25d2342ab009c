import pytest
import torch

from attnrewrite.functional import sparse_attention
from attnrewrite.kernels.csr import provider
from tests.helpers import INF, assert_within_contract, compiled, qkv, results

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def scattered(*shape):
    """As many entries in each matrix, which batched CSR demands, and some empty rows."""
    keep = torch.rand(shape).flatten(-2).argsort(-1).view(shape) < shape[-2] * 3
    return keep.index_fill(-2, torch.tensor(4), False) if len(shape) == 2 else keep


def dense_attention(q, k, v, keep):
    if q.ndim > 2:
        k, v = (x.repeat_interleave(q.size(-3) // k.size(-3), -3) for x in (k, v))
    logits = (q @ k.mT * q.size(-1) ** -0.5).masked_fill(~keep & keep.any(-1, keepdim=True), -INF)
    return (logits.softmax(-1) * keep) @ v


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("crossover", [0.0, 1.0], ids=["tiles", "pairs"])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize(("rank", "leading"), [(2, ()), (3, (4,)), (4, ()), (4, (2, 1)), (4, (2, 4))])
def test_against_dense(rank, leading, layout, crossover, device, monkeypatch):
    monkeypatch.setitem(provider.CROSSOVER, device, crossover)
    keep = scattered(*leading, 70, 150).to(device)
    args = [x[(0,) * (4 - rank)].to(device) for x in qkv(70, 150, kv_heads=2, value_dim=24)]
    mask = keep.to_sparse(layout=layout)
    ours = results(lambda *xs: sparse_attention(*xs, mask), args, True)
    theirs = (results(lambda *xs: dense_attention(*xs, keep), args, True, dtype) for dtype in (None, torch.float64))
    assert_within_contract(ours, *theirs)


def test_the_torch_sparse_spelling_stays_right_under_compile_and_equals_the_direct_call():
    def spelled(q, k, v, pattern):
        scores = torch.sparse.sampled_addmm(pattern, q, k.T, beta=0.0, alpha=0.25)
        return torch.sparse.mm(torch.sparse.softmax(scores.to_sparse_coo(), 1), v)

    q, k, v = (x[0, 0] for x in qkv())
    pattern = scattered(24, 24).float().to_sparse_csr() * 0  # stored zeros count
    want = spelled(q, k, v, pattern)
    for fn in (compiled(spelled), sparse_attention, compiled(lambda *xs: sparse_attention(*xs))):
        torch.testing.assert_close(fn(q, k, v, pattern), want)


@pytest.mark.parametrize("device", DEVICES)
def test_duplicates_false_entries_and_edited_indices(device):
    q, k, v = (x.to(device) for x in qkv(3))
    indices = torch.tensor([[2, 0, 2, 0, 1], [1, 2, 1, 0, 1]], device=device)
    mask = torch.sparse_coo_tensor(indices, torch.tensor([1, 1, 1, 1, 0], device=device).bool(), (3, 3))
    for _ in range(2):
        torch.testing.assert_close(sparse_attention(q, k, v, mask), dense_attention(q, k, v, mask.to_dense()))
        indices[1, 1] = 1


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_on_listed_pairs(device, monkeypatch):
    monkeypatch.setitem(provider.CROSSOVER, device, 1.0)
    q, k, _ = (x.to(device).requires_grad_() for x in qkv(64))
    v, keep = torch.eye(64, device=device).expand(2, 4, -1, -1).clone().requires_grad_(), scattered(64, 64).to(device)
    dropped = sparse_attention(q, k, v, keep.to_sparse(), dropout_p=0.25)
    assert abs((dropped > 0).sum() / (8 * keep.sum()) - 0.75) < 0.05
    want = (dense_attention(q, k, v.detach(), keep) * (dropped > 0) / 0.75) @ v
    upstream = torch.randn_like(want)
    torch.testing.assert_close(*((x, *torch.autograd.grad(x, (q, k, v), upstream)) for x in (dropped, want)))


def unchecked_csr(offsets, columns):
    return torch.sparse_csr_tensor(offsets, columns, [1.0] * len(columns), (3, 3), check_invariants=False)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (lambda: torch.ones(3, 3), "must be a COO or CSR tensor"),
        (lambda: torch.ones(3, 3).to_sparse(1), "1 dense dimensions"),
        (lambda: torch.ones(3, 4).to_sparse(), "does not fit scores"),
        (lambda: torch.ones(3, 3, 3).to_sparse(), "does not fit scores"),
        (lambda: unchecked_csr([0, 1, 1, 2], [0, 3]), "column index of 3, outside 0 to 2"),
        (lambda: unchecked_csr([0, 2, 1, 2], [0, 1]), "must rise from 0"),
        (lambda: torch.sparse_coo_tensor([[0], [-1]], [1.0], (3, 3), check_invariants=False), "dimension 1 of -1"),
    ],
)
def test_bad_masks(mask, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_attention(*qkv(3), mask())
