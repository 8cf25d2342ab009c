"""How the kernels in 8 bits mask a product while it is still an integer; see `codegen/eight_bits.py`."""

import triton
import triton.language as tl

from .constants import PTX

PENALTY = tl.constexpr(2**28)  # no product exceeds 2^21


@triton.jit
def lowered(products: tl.tensor, kept: tl.tensor) -> tl.tensor:
    return tl.where(kept, products, -PENALTY)


@triton.jit
def penalty(kept: tl.tensor) -> tl.tensor:
    """In assembly, so that the compiler keeps it as a number."""
    if PTX:
        result = tl.inline_asm_elementwise("selp.s32 $0, 0, $1, $2;", "=r,r,b", [-PENALTY, kept], tl.int32, True, 1)
    else:
        result = lowered(0, kept)
    return result


@triton.jit
def shared_sum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """In assembly, so that the compiler does not regroup it with what each pair adds."""
    return tl.inline_asm_elementwise("add.s32 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1) if PTX else a + b
