"""Scalar functions that generated formulas call."""

import triton
import triton.language as tl


@triton.jit
def floor_mod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = a % b
    return tl.where(rest < 0, rest + b, rest)


@triton.jit
def floor_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a - floor_mod(a, b)) // b


@triton.jit
def precise_tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def hardware_tanh(x: tl.tensor) -> tl.tensor:
    """Good to 2^-11, which is finer than bfloat16."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)
