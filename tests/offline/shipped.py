"""Programs that ship in packages. Each comes with its inputs for a batch and a length, and their dynamic axes."""

import torch
import torch.nn.functional as F
from torch.export import Dim

from attnrewrite.kernels.triton.carried import forward
from attnrewrite.offline.carried import Carried
from attnrewrite.offline.programs import rewrite_exported
from attnrewrite.planning.options import Options
from attnrewrite.planning.planner import Plan
from tests.helpers import INF, grid, padding, qkv, scores
from tests.jagged import programs
from tests.offline.models import Wrapped

BATCH, LENGTH = Dim("batch"), Dim("length")
TOKENS = {0: BATCH, 2: LENGTH}


def capped(q, k, v):
    i, j = grid(q, k)
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return (30 * torch.tanh(scores(q, k) / 30)).masked_fill((j > i) | (i - j > 200), -INF).softmax(-1) @ v


def padded_hstu(q, k, v, keep):
    return (F.silu(scores(q, k)).tril() * keep / q.size(2)) @ v


def biased(q, k, v, bias):
    i, j = grid(q, k)
    return (torch.tanh(scores(q, k)) + bias).masked_fill(j > i, -1e4).softmax(-1) @ v


def decoding(q, k, v, keep):
    return (20 * torch.tanh(scores(q, k) / 20)).masked_fill(~keep, -1e9).softmax(-1) @ v


def jagged_hstu(q, k, v, offsets, targets):
    return programs.hstu(400, 0.25, q, k, v, offsets, spelling="gather", num_targets=targets)


def _keep(batch, n):
    return padding([n, 0, n // 3][:batch], n)


def _jagged_inputs(batch, n):
    lengths = [n, 7, n // 3][:batch]
    return *programs.tokens(sum(lengths), 2, 32, 32), programs.offsets_of(lengths), torch.tensor([3, 1, 2][:batch])


SHIPPED = {
    "capped": (capped, lambda batch, n: qkv(n, dim=32, heads=2, kv_heads=1, batch=batch), [TOKENS] * 3),
    "padded_hstu": (
        padded_hstu,
        lambda batch, n: (*qkv(n, dim=20, heads=1, batch=batch), _keep(batch, n)),
        [*[TOKENS] * 3, {0: BATCH, 3: LENGTH}],
    ),
    "biased": (
        biased,
        lambda batch, n: (*qkv(n, heads=1, batch=batch), torch.randn(n, n)),
        [*[TOKENS] * 3, {0: LENGTH, 1: LENGTH}],
    ),
    "decoding": (
        decoding,
        lambda batch, n: (*qkv(1, 3 * n, heads=2, batch=batch), _keep(batch, 3 * n)),
        [{0: BATCH}, TOKENS, TOKENS, {0: BATCH, 3: LENGTH}],
    ),
    "jagged_hstu": (jagged_hstu, _jagged_inputs, [*[{0: LENGTH}] * 3, {0: BATCH + 1}, {0: BATCH}]),
}


def inputs_of(name, batch, n, dtype=torch.float32, device="cpu"):
    return tuple(x.to(device, dtype if x.is_floating_point() else x.dtype) for x in SHIPPED[name][1](batch, n))


def other_sizes(name):
    """Of the batch and the length. The export of differences of offsets itself rules out a single sequence."""
    return (3, 37), (2 if name == "jagged_hstu" else 1, 230)


def exported(name, dtype=torch.float32):
    """On the CPU, from 2 samples of 128 tokens."""
    fn, _, axes = SHIPPED[name]
    return torch.export.export(Wrapped(fn), inputs_of(name, 2, 128, dtype), dynamic_shapes=[tuple(axes)])


def carrying(program):
    """Rewritten as for a package on a GPU."""

    def planner(spec, operands, target, *rest):
        assert forward.refusal(spec, operands, target) is None
        return Plan(Carried(), "triton", "", {})

    program, report = rewrite_exported(program, planner, Options(force=True, strict=True))
    assert [site.rewritten for site in report.sites] == [True], str(report)
    return program
