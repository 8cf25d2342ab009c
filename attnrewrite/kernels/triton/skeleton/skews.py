"""Turns products by token and distance into a tile of pairs, and the gradient of that tile back.

With two squares of side `n` side by side, `earlier` and `later`, pair `(r, c)` is in column `n + c - r` of row `r`. The
`n` columns that a row needs are merged into one square, whose rows are then rotated.

In half precision the tile is rounded first, as in eager, and columns `c` and `c + n / 2` travel in one word. A shift of
two such words does the merging, and half of the rotation.
"""

import triton
import triton.language as tl

from .constants import PTX


@triton.jit
def rotated(x: tl.tensor, SIGN: tl.constexpr) -> tl.tensor:
    """Row `r` moves `r` places to the right, or to the left for a `SIGN` of -1."""
    shift, columns = tl.arange(0, x.shape[0])[:, None] * SIGN, tl.arange(0, x.shape[1])[None, :]
    return tl.gather(x, (columns - shift) & (x.shape[1] - 1), 1)


@triton.jit
def rotated_left(words: tl.tensor) -> tl.tensor:
    """The same for up to 32 integers in a row, by swaps that settle one bit of the column each, the lowest first.

    Unlike a gather, this keeps the layout of a product's result, from which the next products take it fast.
    """
    ROWS: tl.constexpr = words.shape[0]
    WIDTH: tl.constexpr = words.shape[1]
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    for bit in tl.static_range(5):
        if (1 << bit) < WIDTH:
            pairs = words.reshape(ROWS, WIDTH // (2 << bit), 2, 1 << bit)
            swapped = (tl.sum(pairs, 2, keep_dims=True) - pairs).reshape(ROWS, WIDTH)
            words = tl.where((((columns & ((1 << bit) - 1)) + rows) & (1 << bit)) != 0, swapped, words)
    return words


@triton.jit
def packed(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds a float32. Left to itself, the compiler would take three slower instructions for each word."""
    left, right = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
    if not PTX:
        low, high = left.to(DTYPE).to(tl.uint16, bitcast=True), right.to(DTYPE).to(tl.uint16, bitcast=True)
        words = low.to(tl.uint32) | (high.to(tl.uint32) << 16)
    else:
        CODE: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if tl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32 $0, $2, $1;"
        words = tl.inline_asm_elementwise(CODE, "=r,f,f", [left, right], tl.uint32, is_pure=True, pack=1)
    return words


@triton.jit
def unpacked(words: tl.tensor, DTYPE: tl.constexpr, RESULT: tl.constexpr) -> tl.tensor:
    if tl.bfloat16 == DTYPE and tl.float32 == RESULT:
        left, right = (words << 16).to(RESULT, bitcast=True), (words >> 16 << 16).to(RESULT, bitcast=True)
    else:
        left = words.to(tl.uint16).to(DTYPE, bitcast=True).to(RESULT)
        right = (words >> 16).to(tl.uint16).to(DTYPE, bitcast=True).to(RESULT)
    return tl.join(left, right).permute(0, 2, 1).reshape(words.shape[0], words.shape[0])


@triton.jit
def is_later(N: tl.constexpr) -> tl.tensor:
    """Which square each element of the merged one is from."""
    return tl.arange(0, N)[:, None] + tl.arange(0, N)[None, :] < N


@triton.jit
def bits_to_skip(N: tl.constexpr) -> tl.tensor:
    """Of the four numbers in a word of `earlier` and one of `later`, a row needs two neighbours."""
    halves_passed = (tl.arange(0, N)[:, None] + tl.arange(0, N // 2)[None, :]) // (N // 2)
    return (32 - 16 * halves_passed).to(tl.uint64)


@triton.jit
def skewed(earlier: tl.tensor, later: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    N: tl.constexpr = earlier.shape[0]
    if tl.float32 == DTYPE:
        tile = rotated(tl.where(is_later(N), later, earlier), 1)
    else:
        both = packed(earlier, DTYPE).to(tl.uint64) | (packed(later, DTYPE).to(tl.uint64) << 32)
        tile = unpacked(rotated((both >> bits_to_skip(N)).to(tl.uint32), 1), DTYPE, tl.float32)
    return tile


@triton.jit
def unskewed(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The transpose of `skewed`: `earlier` and `later`, with zeros where no pair reads them."""
    N: tl.constexpr = tile.shape[0]
    if tl.float32 == DTYPE:
        merged = rotated(tile, -1)
        earlier, later = tl.where(is_later(N), 0.0, merged), tl.where(is_later(N), merged, 0.0)
    else:
        both = rotated_left(packed(tile, DTYPE)).to(tl.uint64) << bits_to_skip(N)
        earlier, later = unpacked(both.to(tl.uint32), DTYPE, DTYPE), unpacked((both >> 32).to(tl.uint32), DTYPE, DTYPE)
    return earlier, later
