"""Interval bounds, grids and neighbourhoods, each against plain evaluation."""

import random

import pytest
import torch

from attnrewrite.spec import algebra as al
from attnrewrite.spec.evaluate import Block, at
from attnrewrite.spec.expr import KEY, QUERY, const, find
from attnrewrite.spec.grid import Grid, restate
from attnrewrite.spec.intervals import bounds_of, extreme
from attnrewrite.spec.neighborhood import Window, mask_of, recognise
from tests.functional.oracle import draw


def integer(rng, depth):
    if not depth:
        return rng.choice([QUERY, KEY, al.sub(QUERY, KEY), const(rng.randint(-20, 40))])
    a, b, n = integer(rng, depth - 1), integer(rng, rng.randrange(depth)), const(rng.choice([2, 3, 5, 6, 12, 30]))
    steps = [al.add(a, b), al.sub(a, b), al.mul(a, b), al.mul(a, a), al.floordiv(a, n), al.mod(a, n)]
    steps += [al.apply("abs", a), al.apply("minimum", a, b), al.apply("maximum", a, b), al.where(al.le(a, n), a, b)]
    return rng.choice(steps)


def condition(rng):
    parts = [rng.choice([al.le, al.le, al.eq])(integer(rng, 2), integer(rng, 1)) for _ in range(2)]
    return rng.choice([al.and_, al.or_])(parts[0], al.not_(parts[1]))


def matrix(formula, n):
    return Block.whole((1, 1, n, n), [], [], torch.device("cpu"))(formula).expand(1, 1, n, n)[0, 0]


def test_bounds_never_rule_out_a_live_block_nor_call_a_masked_one_full():
    decided = 0
    for seed in range(400):
        mask = condition(random.Random(seed))
        bounds, given = bounds_of(mask, mask), {}
        for n, term in enumerate(bounds.terms):
            blocks = matrix(term, 60).reshape(15, 4, 15, 4)
            given |= {extreme(n, False): blocks.amin((1, 3)), extreme(n, True): blocks.amax((1, 3))}
        somewhere, everywhere = (Block((), (), (), "cpu")(x, given) for x in (bounds.somewhere, bounds.everywhere))
        truth = matrix(mask, 60).reshape(15, 4, 15, 4).sum((1, 3))
        assert not (~somewhere & (truth > 0)).any() and not (everywhere & (truth < 16)).any(), seed
        decided += (~somewhere | everywhere).float().mean()
    assert decided > 200


@pytest.mark.parametrize("grid", [Grid((2, 5, 6)), Grid((6, 12), lead=7)])
def test_restating_in_coordinates_changes_no_value(grid):
    for seed in range(200):
        formula = integer(random.Random(seed), 3)
        restated = restate(formula, {x: grid.token(grid.digits(x)) for x in (QUERY, KEY)})
        back = {x: grid.coordinates(x.args[0])[x.value[0]] for x in find("digit", restated)}
        assert torch.equal(matrix(al.substitute(restated, back), 60), matrix(formula, 60)), seed


def test_a_long_mask_that_always_starts_at_the_first_key_tries_one_window(monkeypatch):
    tried, limits = [], Window.limits
    monkeypatch.setattr(Window, "limits", lambda self, i: tried.append(self) or limits(self, i))
    assert recognise(al.le(KEY, al.add(QUERY, const(3))), (5000, 5000)) is None
    assert len(tried) == 1


@pytest.mark.parametrize("seed", range(30))
def test_a_neighbourhood_is_recognised_and_one_pair_less_is_not(seed):
    shape, settings = draw(seed)
    mask, n = (
        mask_of([Window(*fields) for fields in zip(shape, *settings.values(), strict=True)]),
        torch.Size(shape).numel(),
    )
    assert torch.equal(matrix(mask_of(recognise(mask, (n, n))), n), matrix(mask, n))
    last = int(at(mask, torch.tensor(n // 2), torch.arange(n)).nonzero().max())
    dented = al.and_(mask, al.le(KEY, al.where(al.eq(QUERY, const(n // 2)), const(last - 1), const(n))))
    assert recognise(dented, (n, n)) is None
