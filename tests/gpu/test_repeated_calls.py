"""A race shows in few calls, and only at sizes where programs compete. Set MORE_PROGRAMS to multiply their number."""

import os

import pytest
import torch

import attnrewrite
from tests.gpu import programs
from tests.gpu.watching import as_meant_for, expecting, poison_free_memory
from tests.helpers import assert_within_contract, compiled, probe, results

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite")]
REPEATS = 100
MORE = int(os.environ.get("MORE_PROGRAMS", 1))
SEEDS = [(family, seed) for family, (_, count) in programs.FAMILIES.items() for seed in range(count * MORE)]


def seeded(rewritten, args):
    torch.manual_seed(1)
    return results(rewritten, args, True)


def assert_right(program, got, args):
    if not program.dropout:
        wide = torch.float64 if args[0].dtype == torch.float32 else torch.float32
        return assert_within_contract(got, *(results(program.function, args, True, x) for x in (None, wide)))
    # The output is linear in the values, so these sums are equal if both passes drop the same weights.
    by_output, by_values = got[0].double() * probe(got[0]), got[3].double() * args[2]
    assert (by_output.sum() - by_values.sum()).abs() < 0.03 * (by_output.norm() + by_values.norm())
    assert all(x.isfinite().all() for x in got)


def differs(got, first, in_one_pass):
    """Only two gradients are summed in no fixed order: that of a learned bias and, in one pass, that of the queries."""
    exact = [(a != b).any() for a, b in zip(got[:4], first[:4], strict=True)]
    if in_one_pass:
        a, b, number = got[1].float(), first[1].float(), torch.finfo(first[1].dtype)
        last_bit = number.eps * b.abs().clamp_min(number.smallest_normal)
        exact[1] = ~((a - b).abs() <= last_bit + 2**-20 * b.abs().max()).all()
    sums = [~((a - b).float().norm() <= 0.01 * b.float().norm()) for a, b in zip(got[4:], first[4:], strict=True)]
    return torch.stack(exact + sums)


@pytest.mark.parametrize(("family", "seed"), SEEDS)
def test_every_call_is_right(family, seed):
    program = programs.build(family, seed)
    print(program.description)
    compiler = "aot_eager" if seed % 3 else "inductor"
    options = {"kernel": program.kernel, "compiler": compiler, "frozen_masks": program.frozen}
    rewritten = compiled(program.function, len(program.calls) > 1, **options)
    with attnrewrite.record() as report, as_meant_for(family), expecting(program.schemes) as passes:
        firsts = [seeded(rewritten, args) for args in program.calls]
    in_one_pass = any(x.choice.scheme.name.endswith("one_pass") for x in passes)
    assert "boxes" not in family or all(x.problem.tiling.walks for x in passes)
    assert not program.frozen or all(x.problem.spec.jagged for x in passes)
    assert report.sites and all(site.kernel == program.kernel for site in report.sites), report
    for args, first in zip(program.calls, firsts, strict=True):
        assert_right(program, first, args)
    if seed % 4 == 1 and not program.dropout:  # inference has kernels of its own
        torch.testing.assert_close(results(rewritten, program.calls[0], False)[0], firsts[0][0], atol=0.01, rtol=0.01)
    torch.cuda.empty_cache()

    wrong = 0
    for repeat in range(REPEATS):
        poison_free_memory()
        n = repeat % len(firsts)
        wrong += differs(seeded(rewritten, program.calls[n]), firsts[n], in_one_pass).int()
    assert not wrong.any(), f"of {REPEATS} calls, so many changed the output and each gradient: {wrong.tolist()}"
