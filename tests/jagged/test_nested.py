"""Nested tensors that are padded for the attention."""

import pytest
import torch

from tests.helpers import INF, check_fused, compiled
from tests.jagged import programs as p

LIMIT, LENGTHS = 24, [24, 3, 7, 1, 18]


def attend(nested, offsets, fill=0.0):
    q, k, v = (x.to_padded_tensor(fill, (len(LENGTHS), LIMIT, *x.shape[2:])).transpose(1, 2) for x in nested)
    scores = q @ k.mT / 4
    if offsets is not None:
        scores = scores.masked_fill(~p.is_real(offsets, LIMIT)[:, None, None], -INF)
    return (scores.softmax(-1) @ v).transpose(1, 2)


def inputs():
    return *p.tokens(sum(LENGTHS)), p.offsets_of(LENGTHS)


def nest(tensors, offsets, **more):
    return [torch.nested.nested_tensor_from_jagged(x, offsets, **more) for x in tensors]


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_made_in_the_graph(compiler):
    def f(q, k, v, offsets):
        return p.unpad_by_gather(attend(nest((q, k, v), offsets), offsets), offsets, len(q))

    site = check_fused(f, *inputs(), compiler=compiler)
    assert site.mask == "jagged" and "stay" not in site.reason


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_given_to_the_graph(compiler):
    def inner(q, k, v):
        return attend((q * 2, k, v), v.offsets())

    def around(fn):
        return lambda *args: fn(*nest(args[:3], args[3]))

    rewritten = around(compiled(inner, compiler=compiler))
    assert check_fused(around(inner), *inputs(), rewritten=rewritten).mask == "jagged"


def test_an_edit_after_the_pad_is_not_seen():
    def f(q, k, v, offsets):
        nested = nest((q * 1, k * 1, v * 1), offsets)
        q, k, v = (x.to_padded_tensor(0.0, (5, LIMIT, *x.shape[2:])).transpose(1, 2) for x in nested)
        nested[1].mul_(2)
        return (q @ k.mT).softmax(-1) @ v

    assert check_fused(f, *inputs(), train=False).mask == "jagged"


def test_padding_that_counts_stays():
    site = check_fused(lambda *args: attend(nest(args[:3], args[3]), None, fill=1.0), *inputs())
    assert "not known to be masked" in site.reason
