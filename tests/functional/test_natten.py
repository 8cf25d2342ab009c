"""The calls with NATTEN's signatures, against the real package."""

import inspect
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from attnrewrite.functional import natten
from tests.functional.oracle import masked_attention, natten_call, natten_mask
from tests.functional.reference import assert_like
from tests.functional.test_neighborhood import tensors

CASES = {
    1: ((40,), {"kernel_size": 6, "stride": 2, "dilation": 3, "is_causal": True}),
    2: ((7, 9), {"kernel_size": (3, 4), "stride": (1, 2), "dilation": None, "is_causal": None}),
    3: ((4, 5, 6), {"kernel_size": 3, "stride": None, "dilation": (1, 1, 2), "is_causal": (True, False, False)}),
}


def with_additional_keys(fn, q, k, v, keys, values, **options):
    return fn(q, k, v, additional_keys=keys, additional_values=values, return_lse=True, **options)


def joined(q, k, v, keys, values, keep):
    k, v = (torch.cat([own.flatten(1, -3), more], 1) for own, more in ((k, keys), (v, values)))
    return masked_attention(q, k, v, F.pad(keep, (0, keys.size(1)), value=True))


@pytest.mark.parametrize("rank", CASES)
def test_the_signature(rank):
    ours, theirs = (
        inspect.signature(fn).parameters.values() for fn in (getattr(natten, f"na{rank}d"), natten_call(rank))
    )
    assert [(x.name, x.default, x.kind) for x in ours] == [(x.name, x.default, x.kind) for x in theirs]


@pytest.mark.parametrize("rank", CASES)
def test_outputs_and_gradients(rank):
    (grid, settings), ours, theirs = CASES[rank], getattr(natten, f"na{rank}d"), natten_call(rank)
    args = [*tensors(2, *grid), *tensors(2, 5)[1:]]
    if rank == 1:
        torch.testing.assert_close(*(fn(*args[:3], **settings, scale=0.0) for fn in (ours, theirs)))
    torch.testing.assert_close(*(with_additional_keys(fn, *args, **settings, scale=0.3) for fn in (ours, theirs)))
    plain = partial(joined, keep=natten_mask(grid, **settings))
    for dtype in (torch.float32, torch.bfloat16):
        assert_like(partial(with_additional_keys, ours, **settings), plain, [x.to(dtype) for x in args])


@pytest.mark.parametrize("additional", [0, 5])
def test_one_graph(additional):
    grid, settings = CASES[2]
    ours = partial(with_additional_keys, torch.compile(natten.na2d, backend="aot_eager", fullgraph=True), **settings)
    assert_like(
        ours, partial(joined, keep=natten_mask(grid, **settings)), [*tensors(2, *grid), *tensors(2, additional)[1:]]
    )


def test_every_setting_of_nattens_own_kernels_raises():
    settings = list(inspect.signature(natten.na1d).parameters.values())[10:-1]
    assert (settings[0].name, settings[-1].name) == ("attention_kwargs", "torch_compile")
    for x in settings:
        with pytest.raises(NotImplementedError, match=f"leave out {x.name}:"):
            natten.na1d(*tensors(1, 9), 3, **{x.name: (8,) if x.default is None else not x.default})


def test_bad_tensors():
    args, (_, keys, values) = tensors(2, 9), tensors(2, 5)
    with pytest.raises(ValueError, match=r"na2d takes \[batch, 2 grid axes, heads, dim\]"):
        natten.na2d(*args, 3)
    for more, message in [
        ((keys, None), "both be tensors"),
        ((keys[:1], values), r"additional_keys must be \[2, tokens, 1, 32\]"),
        ((keys, values[..., :8]), "additional_values must be"),
        ((keys, values[:, :4]), "do not fit together"),
    ]:
        with pytest.raises(ValueError, match=message):
            with_additional_keys(natten.na1d, *args, *more, kernel_size=3)
