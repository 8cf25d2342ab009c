"""Runs a function in 8 bits, and shows which rows really ran in them."""

import contextlib
from unittest import mock

import torch

import attnrewrite
from attnrewrite.planning.eight_bits import judging
from tests.helpers import TRITON_DEVICE, compiled, qkv, results
from tests.kernels import cases

USUAL_ERROR = 0.055  # on normal numbers, whose outputs cancel. It is about 4%


def in_eight_bits(fn, **options):
    return compiled(fn, **{"kernel": "triton", "precision": "8bit"} | options)


def tokens(n, m=None, dim=64, dtype=torch.float16, device=TRITON_DEVICE, **shape):
    """With `helpers.scores`, their logits have a deviation of 1."""
    q, k, v = qkv(n, m, dim, **{"heads": 2, "batch": 1} | shape)
    return [x.to(device, dtype) for x in (q * (16 / dim) ** 0.5, k, v)]


def wide_case(name, dim, dtype):
    """One of the kernels' cases, with heads that 8 bits take."""
    with mock.patch.object(cases, "qkv", lambda *n, **shape: tokens(*n, dim=dim, dtype=torch.float32, **shape)):
        return cases.build(name, dtype, TRITON_DEVICE)


@contextlib.contextmanager
def noting_doubts():
    """For each call in 8 bits, whether each row was in doubt."""

    def plans_of(route):
        def call(*inputs):
            found = real(route)(*inputs)
            doubts.append(found[-1][..., : inputs[0].size(2)] != 0)
            return found

        return call

    doubts, real = [], judging._plans_of
    with mock.patch.object(judging, "_plans_of", plans_of):
        yield doubts


def error_of(got, wanted):
    finite = wanted.isfinite()
    return float((got.float() - wanted)[finite].norm() / wanted[finite].norm())


def check_in_eight_bits(fn, args, rewritten=None, **options):
    """Against eager in float32. Gives the output, and the rows that were in doubt."""
    with attnrewrite.record() as report, noting_doubts() as doubts:
        (got,) = results(rewritten or in_eight_bits(fn, **options), args, False)
    assert [x.objection for x in report.precisions] == [None], report
    (wanted,) = results(fn, args, False, torch.float32)
    assert got.dtype == args[0].dtype and error_of(got, wanted) < USUAL_ERROR
    return got, doubts[0]
