"""Layers between the pad and the products move to the jagged tokens, where that is provably the same."""

import pytest
import torch
import torch.nn.functional as F

import attnrewrite
from tests.helpers import INF, check, check_fused
from tests.jagged import programs as p
from tests.jagged.test_matching import LIMIT, check_padded, check_unpadded

LENGTHS, WIDTH = [24, 3, 7, 1, 18], 32


def inputs(lengths=LENGTHS, strays=0):
    x, weight = torch.randn(sum(lengths) + strays, 1, WIDTH), torch.randn(3 * WIDTH, WIDTH) / 6
    return x, weight, torch.randn(3 * WIDTH), p.offsets_of(lengths)


def masked(scores, offsets):
    return scores.masked_fill(~p.is_real(offsets, LIMIT)[:, None, None], -INF).softmax(-1)


def unmasked(scores, offsets):
    return F.silu(scores)


def layer(project, weigh=masked, spelling="fbgemm", unpads=True):
    pad, unpad = p.SPELLINGS[spelling]

    def attention(x, weight, bias, offsets):
        parts = project(pad(x, offsets, LIMIT).flatten(2), weight, bias)
        q, k, v = (y.reshape(-1, LIMIT, 2, 16).transpose(1, 2) for y in parts)
        out = (weigh(q @ k.mT / 4, offsets) @ v).transpose(1, 2)
        return unpad(out, offsets, x.size(0)) if unpads else out

    return attention


def chunked(x, weight, bias):
    return F.linear(x, weight, bias).chunk(3, -1)


def separate(x, weight, bias):
    return [F.linear(x, *part) for part in zip(weight.chunk(3), bias.chunk(3), strict=True)]


def unbound(x, weight, bias):
    return F.linear(F.layer_norm(x, [WIDTH], bias[:WIDTH]), weight).unflatten(2, (3, -1)).permute(2, 0, 1, 3).unbind()


def activated(x, weight, bias):
    y = F.silu(x @ weight.T)
    return y[..., :WIDTH], y.split([WIDTH, WIDTH, WIDTH], 2)[2], y.unflatten(2, (3, -1))[:, :, 1]


@pytest.mark.parametrize("project", [chunked, separate, unbound, activated])
@pytest.mark.parametrize(("spelling", "dynamic"), [("fbgemm", False), ("gather", True)])
def test_projections(project, spelling, dynamic):
    check_unpadded(layer(project, spelling=spelling), *inputs(), dynamic=dynamic)


def test_zeros_that_stay_zeros_need_no_mask():
    check_unpadded(layer(activated, unmasked), *inputs())


@pytest.mark.parametrize(
    "project", [chunked, lambda x, weight, bias: chunked(F.layer_norm(x, [WIDTH], None, bias[:WIDTH]), weight, None)]
)
def test_padding_that_a_bias_fills_counts(project):
    check_padded(layer(project, unmasked), *inputs(), because="not known to be masked")


def test_a_nan_in_a_token_that_the_pad_leaves_out_reaches_no_gradient():
    x, *rest = inputs([30, 5], strays=3)
    x[[27, 36]] = torch.nan
    assert check_fused(layer(chunked), x, *rest, wide=False).mask.startswith("jagged")


def test_a_stored_program(tmp_path):
    fn, args = layer(chunked, spelling="gather"), inputs()
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x, w, b, offsets: fn(x, w, b, offsets)})
    torch.export.save(attnrewrite.rewrite(torch.export.export(module(), args)), tmp_path / "layer.pt2")
    loaded = torch.export.load(tmp_path / "layer.pt2")
    assert loaded.graph_module.code.count("aten.linear") == 1 and "aten.chunk" not in loaded.graph_module.code
    check(fn, *args, rewritten=loaded.module())


def test_autocast():
    def f(*args):
        with torch.autocast("cpu", torch.bfloat16, enabled=args[0].dtype != torch.float64):
            return layer(chunked, spelling="gather")(*args)

    assert check_fused(f, *inputs()).mask == "jagged"


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, weight: F.linear(x.mT, weight[:LIMIT, :LIMIT]).mT,
        lambda x, weight: F.layer_norm(x, [LIMIT, WIDTH]),
        lambda x, weight: weight[:LIMIT, :LIMIT] @ x,
        lambda x, weight: x * torch.arange(LIMIT)[:, None],
    ],
)
def test_layers_that_mix_tokens_or_know_their_places_stay_padded(mix):
    check_padded(layer(lambda x, weight, bias: chunked(mix(x, weight), weight, bias)), *inputs())


def test_a_projection_that_padded_queries_need_runs_only_once():
    check_padded(layer(chunked, unpads=False), *inputs(), because="also needed padded")
    assert "queries stay padded" in check_fused(layer(separate, unpads=False), *inputs(), wide=False).reason
