"""Scalar functions, most of them for generated formulas."""

import triton
import triton.language as tl

from .constants import APPROXIMATE_TANH, GLUON, PTX, REMAINDERS


@triton.jit
def truth(VALUE: tl.constexpr) -> tl.tensor:
    return tl.full([1, 1], VALUE, tl.int1)


@triton.jit
def floor_mod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = a % b
    return tl.where(rest < 0, rest + b, rest)


@triton.jit
def floor_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    quotient = a // b
    return tl.where(a % b < 0, quotient - 1, quotient)


@triton.jit
def approximate(INSTRUCTION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION, "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def unfused_difference(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`a - b`. Written plainly, it may join a product in `a` as a multiply-add, which skips the rounding of `a`."""
    if not PTX:  # on AMD, the compiler is told to join none
        result = a - b
    else:
        result = tl.inline_asm_elementwise("sub.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, is_pure=True, pack=1)
    return result


@triton.jit
def rounded_to_bfloat16(x: tl.tensor) -> tl.tensor:
    """As float32. The instruction for a pair is faster than that for one number, and its upper half needs no shift."""
    if not PTX:
        result = x.to(tl.bfloat16).to(tl.float32)
    else:
        ROUND: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
        result = tl.inline_asm_elementwise(ROUND, "=r,f", [x], tl.int32, True, 1).to(tl.float32, bitcast=True)
    return result


@triton.jit
def remainder(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """What rounding a float32 to that dtype drops."""
    return x - x.to(DTYPE).to(tl.float32)


@triton.jit
def second_output(out: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return remainder(out, DTYPE) if REMAINDERS else out


@triton.jit
def compare(RELATION: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """By "lt", "le" or "eq".

    With plain operators, Triton 3.6 packs a tile's results into words and unpacks them. That saves registers in small
    programs, and costs time in the Hopper kernels.
    """
    if not GLUON:
        result = a < b if RELATION == "lt" else a <= b if RELATION == "le" else a == b
    else:
        a, b = tl.cast(a, (a + b).dtype), tl.cast(b, (a + b).dtype)
        TYPE: tl.constexpr = ".f32" if a.dtype == tl.float32 else ".s64" if a.dtype == tl.int64 else ".s32"
        SET: tl.constexpr = "setp." + RELATION + TYPE + " $0, $1, $2;"
        result = tl.inline_asm_elementwise(SET, "=b,l,l" if TYPE == ".s64" else "=b,r,r", [a, b], tl.int1, True, 1)
    return result


@triton.jit
def select(condition: tl.tensor, x: tl.tensor, OTHERWISE: tl.constexpr) -> tl.tensor:
    """One instruction for each float32, where `where` may take one for each part of the condition."""
    if not PTX:
        result = tl.where(condition, x, OTHERWISE)
    else:
        SELECT: tl.constexpr = "selp.f32 $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(SELECT, "=f,f,f,b", [x, OTHERWISE, condition], tl.float32, True, 1)
    return result


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """The same int32 scalar. The compiler cannot tell, so it keeps no earlier result of `x` for later use."""
    if PTX:
        x = tl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], tl.int32, False, 1)
    return x


@triton.jit
def one_by_one(pointers: tl.tensor) -> tl.tensor:
    """The same pointers, of unknown alignment, so that neighbouring threads take neighbouring elements.

    Before Hopper an atomic sum takes one float of each thread, and would otherwise fill a quarter of each line.
    """
    return pointers + opaque(tl.program_id(0) * 0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    if APPROXIMATE_TANH:  # good to 2^-11, which is finer than bfloat16
        result = approximate("tanh.approx.f32 $0, $1;", x)
    else:
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        result = tl.where(square < 0.09, series, 1 - 2 / (tl.exp(2 * x) + 1))
    return result


@triton.jit
def sigmoid_of_bits(bits: tl.tensor) -> tl.tensor:
    """Takes `-x * log2(e)`. The hardware's reciprocal is good to one unit in the last place."""
    total = 1 + tl.exp2(bits)
    return approximate("rcp.approx.ftz.f32 $0, $1;", total) if PTX else 1 / total
