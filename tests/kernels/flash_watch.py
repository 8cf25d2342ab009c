"""Runs a case of `flash_cases.py`, and checks that FlashAttention 4 itself gave the results."""

import contextlib
import sys
from unittest import mock

import torch

import attnrewrite
from attnrewrite.kernels.flash.formulas import redo
from tests.helpers import assert_within_contract, compiled, results


@contextlib.contextmanager
def watching():
    """Notes the options of each call of the package, and whether our own kernels were told to repeat a pass."""
    interface, calls, flags = sys.modules["flash_attn.cute.interface"], [], []

    def spy(function, note):
        def call(*arguments, **options):
            note(result := function(*arguments, **options), options)
            return result

        vars(call).update(vars(function), __wrapped__=function)  # the package keeps its caches on its functions
        return call

    with contextlib.ExitStack() as stack:
        for name in ("_flash_attn_fwd", "_flash_attn_bwd"):
            noting = spy(getattr(interface, name), lambda _, options: calls.append(options))
            stack.enter_context(mock.patch.object(interface, name, noting))
        stack.enter_context(
            mock.patch.object(redo, "_is_doubtful", spy(redo._is_doubtful, lambda x, _: flags.append(x)))
        )
        yield calls, flags


def listed_share(blocks):
    return float((blocks.mask_block_cnt + blocks.full_block_cnt).float().mean()) / blocks.mask_block_idx.size(3)


def check_case(case, device, rewritten=None, **options):
    args = case.arguments(device)
    with watching() as (calls, flags), attnrewrite.record() as report:
        got = results(rewritten or compiled(case.attend, kernel="flash_attn_4", **options), args, case.train)
    assert rewritten or report.sites, "no attention was found"
    assert all("with these formulas" in x.reason for x in report.sites), [x.reason for x in report.sites]
    assert len(calls) == 1 + case.train, f"FlashAttention 4 was called {len(calls)} times"
    shares = [listed_share(x["block_sparse_tensors"]) if x.get("block_sparse_tensors") else 1.0 for x in calls]
    eager, wide = (results(case.attend, args, case.train, dtype) for dtype in (None, torch.float32))
    print(f"shares of listed blocks {shares}, flags to redo {[bool(x) for x in flags]}")  # shown if the test fails
    for name, ours, theirs, exact in zip(("out", "dq", "dk", "dv", "dmore"), got, eager, wide, strict=False):
        print(name, describe_error(ours, exact), "; eager:", describe_error(theirs, exact))
    assert_within_contract(got, eager, wide)
    assert [share < 1 for share in shares] == [case.skips] * len(calls)
    assert any(map(bool, flags)) == case.redone


def describe_error(x, exact):
    errors = (x.float() - exact).abs().nan_to_num(torch.inf, torch.inf)
    worst = [int(n) for n in torch.unravel_index(errors.argmax().cpu(), errors.shape)]
    return f"off by up to {float(errors.max()):.3g} at {worst}, {int((~x.isfinite()).sum())} not finite"
