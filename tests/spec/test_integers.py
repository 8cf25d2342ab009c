"""Integer formulas with extreme constants mean what the same code means in PyTorch, overflow included."""

import os
import random
import sys

import pytest
import torch

from attnrewrite.functional import mask_mods
from attnrewrite.functional.recording import Recorder
from attnrewrite.spec import algebra as al
from attnrewrite.spec import intervals, linear, masks
from attnrewrite.spec.evaluate import Block, band_limits
from attnrewrite.spec.expr import KEY, QUERY, const, size, walk
from attnrewrite.spec.grid import Grid, restate
from tests.functional.test_attention import OURS, compare, tensors
from tests.helpers import INF, check_fused, compiled, grid, qkv, scores

MAX, MIN, CPU = sys.maxsize, -sys.maxsize - 1, torch.device("cpu")
EDGES = [2**bits + step for bits in (7, 24, 30, 31, 32, 40, 59, 60, 61, 62) for step in (-1, 0, 3)]
EXTREMES = [*EDGES, *(-n for n in EDGES), *[MAX, MAX - 2, MAX - 70, MIN, MIN + 1, MIN + 70, 6364136223846793005] * 4]
DRAWS = int(os.environ.get("PROGRAMS", 500))


def random_mask(seed, n, device=CPU):
    """The source of a `mask_mod`, and the function."""
    draw = random.Random(seed)

    def number():
        return draw.choice(EXTREMES) if draw.random() < 0.5 else draw.randint(-9, 9)

    def integer(depth):
        if depth == 0:
            return draw.choice(["i", "j", "(i - j)", "(j - i)", "(i - j)", "data[i]", "data[j]", "data[b]"])
        a, b, k = integer(depth - 1), integer(draw.randrange(depth)), number()
        divisor, small = min(abs(k), MAX) or 1, k % 2**32 - 2**31
        return draw.choice(
            [
                *(f"({a} {op} {other})" for op in "+-*" for other in (b, k, k)),
                *(f"({a} {op} {divisor})" for op in ("//", "%")),
                *(f"({a}.int() {op}).long()" for op in (f"* {small}", f"+ {small}", f"// {divisor % 2**31 or 1}")),
                *(f"{a}.{method}" for method in ("abs()", "abs()", f"clamp(min={k})", f"minimum({b})", "neg()")),
                f"torch.where({condition(depth - 1)}, {a}, {draw.choice([b, k])})",
            ]
        )

    def condition(depth):
        other = draw.choice([number(), number(), integer(draw.randint(0, depth))])
        return f"({integer(depth)} {draw.choice(['<', '<=', '>', '>=', '==', '!='])} {other})"

    source = f"{condition(draw.randint(0, 3))} {draw.choice('&|^')} ~{condition(draw.randint(0, 2))}"
    data = torch.tensor([number() for _ in range(n)], device=device)
    return source, eval(f"lambda b, h, i, j: {source}", {"torch": torch, "data": data})


def holds_in_blocks(somewhere, everywhere, want, side):
    blocks = want.unflatten(0, (-1, side)).unflatten(2, (-1, side))
    return (somewhere | ~blocks.any(3).any(1)).all() and (~everywhere | blocks.all(3).all(1)).all()


def test_formulas_and_all_that_is_read_off_them():
    n, side = 12, 3
    i, j, zero = torch.arange(n)[:, None], torch.arange(n), torch.zeros(1, dtype=torch.int64)
    for seed in range(DRAWS):
        source, mask_mod = random_mask(seed, n)
        recording = Recorder(CPU, mask_mods.NAMES).record(mask_mod)
        assert mask_mods.has_formula(recording), source
        mask, captured, sizes = mask_mods.mask_of(recording, (1, 1, n, n), [], CPU, compiled=bool(seed % 4))
        block, want = Block.whole((1, 1, n, n), captured, sizes, CPU), mask_mod(zero, zero, i, j).expand(n, n)
        assert (block(mask) == want).all(), source
        for x in (x for x in walk(mask) if x.kind == "int"):
            for low, high in (linear.bounds(x), linear.magnitudes(x), linear.bounds(x, {QUERY: n, KEY: n})):
                assert low <= block(x).min().item() and block(x).max().item() <= high, source

        low, high = band_limits(mask, sizes, n, n)
        assert ((block(masks.split_band(mask)[1]) & (low <= j - i) & (j - i <= high)) == want).all(), source

        bounds, given = intervals.bounds_of(mask, mask), {}
        for place, term in enumerate(bounds.terms):
            values = block(term).flatten().expand(n).view(-1, side)
            for greatest, ends in enumerate(values.aminmax(dim=1)):
                given[intervals.extreme(place, greatest)] = ends if term.uses(KEY) else ends[:, None]
        judge = Block((), (), (), CPU)
        assert holds_in_blocks(judge(bounds.somewhere, given), judge(bounds.everywhere), want, side), source

        given = {}
        for (first, last), starts in zip(intervals.CORNERS.values(), (i[::side], j[::side]), strict=True):
            given |= {first: starts, last: starts + side - 1}
        judge = Block.whole((1, 1, n, n), captured, sizes, CPU)
        judge._view = lambda tensor, load: None
        verdicts = [judge(x, given) for x in intervals.bounds_by_corners(mask, mask)]
        assert holds_in_blocks(*verdicts, want, side), source

        board = Grid((3, 4))
        in_digits = restate(mask, {KEY: board.token(board.digits(KEY))})
        back = al.substitute(in_digits, dict(zip(board.digits(KEY), board.coordinates(KEY), strict=True)))
        assert (block(back) == want).all(), source


def mixed_mask(seeds, n, device=CPU):
    """Each head has a mask of its own, so that one kernel tries several."""
    parts = [random_mask(seed, n, device)[1] for seed in seeds]

    def mask_mod(b, h, i, j):
        keep = i == j
        for head, part in enumerate(parts):
            keep = keep | ((h == head) & part(b, h, i, j))
        return keep

    return mask_mod


@OURS
@pytest.mark.parametrize("seed", range(DRAWS // 500))
def test_kernels(seed, kernel, device, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", kernel)
    monkeypatch.setattr(mask_mods, "stored", None)
    mask_mod = mixed_mask(range(8 * seed, 8 * seed + 8), 70, device)
    compare(tensors([1, 70], heads=8, kv_heads=8, device=device), mask_mod=mask_mod)


@pytest.mark.parametrize("seed", range(DRAWS // 100))
def test_compiled_code(seed):
    mask_mod = random_mask(seed, 24)[1]

    def layer(q, k, v):
        i, j = grid(q, k)
        keep = mask_mod(i[:1], i[:1], i, j) | (i == j)
        return scores(q, k).masked_fill(~keep, -INF).softmax(-1) @ v

    check_fused(layer, *qkv(), kernel="tiled", dynamic=bool(seed % 2))


WINDOWS = {
    "abs": lambda i, j, window: (i - j).abs() <= window,
    "strict": lambda i, j, window: ~((i - j).abs() > window),
    "difference": lambda i, j, window: i - j < window,
    "first key": lambda i, j, window: j >= i - window,
    "last query, which overflows": lambda i, j, window: (i <= j + window) | (i == j),
}


def windowed(name):
    def layer(q, k, v, window):
        i, j = grid(q, k)
        return scores(q, k).masked_fill(~((j <= i) & WINDOWS[name](i, j, window)), -INF).softmax(-1) @ v

    return layer


@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_without_limit(name):
    site = check_fused(windowed(name), *qkv(), MAX)
    assert site.mask == "causal" or "overflows" in name
    compare(tensors([2, 24]), mask_mod=lambda b, h, i, j: (j <= i) & WINDOWS[name](i, j, MAX))


@pytest.mark.parametrize("name", ["abs", "last query, which overflows"])
def test_a_dynamic_window_may_grow_to_any_size(name, caplog):
    layer, args = windowed(name), qkv()
    rewritten = compiled(layer, dynamic=True, kernel="cpp")
    for window, compiles in [(5, True), (9, False), (MAX, True), (2**31, False), (MAX - 7, False), (7, False)]:
        with torch.compiler.set_stance("default" if compiles else "fail_on_recompile"):
            torch.testing.assert_close(rewritten(*args, window), layer(*args, window))
    assert not [x for x in caplog.records if x.name == "attnrewrite"]  # no kernel gave way to another


def test_narrow_integers_wrap_around():
    def layer(q, k, v, dtype, step):
        i = torch.arange(q.size(2), dtype=dtype) * step
        return scores(q, k).masked_fill(i[:, None] < i, -INF).softmax(-1) @ v

    for dtype, step in ((torch.int32, 2**28), (torch.int16, 2**12), (torch.uint8, 20)):
        check_fused(layer, *qkv(), dtype, step)
    compare(tensors([2, 24]), mask_mod=lambda b, h, i, j: j.int() % (2**32 + 5) <= i.int() // (2**32 + 3))


def test_a_product_of_lengths_is_a_length():
    tokens = al.mul(al.mul(size(0), size(1)), size(2))
    assert linear.nonnegative(tokens) and masks.split_band(al.le(al.sub(QUERY, tokens), KEY))[0].low
    assert not linear.nonnegative(al.mul(tokens, const(2**20)))
