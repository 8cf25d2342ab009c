"""Machine code cut down from kernels that gave wrong answers on an H100."""

import pytest

from attnrewrite.kernels.triton.sm90.audit import Program, unused_barriers

DESCRIBE = ["UMOV UR5, 0x40000040", "UMOV UR4, URZ", "UIADD3.X UR7, UR4, 0x40000040, URZ, UP0, !UPT"]
PRODUCT = "HGMMA.64x64x16.F32 R24, gdesc[UR4], RZ, !UPT"
FROM_REGISTERS = "HGMMA.64x64x16.F32 R24, R120, gdesc[UR4], R24, gsb0"


def faults(*code):
    """A branch names its target by line, from 1."""
    lines = ["LDC R1, c[0x0][0x28]", *code, "EXIT"]
    lines = [f"{x.split('#')[0]}{16 * int(x.split('#')[1]):#x}" if "#" in x else x for x in lines]
    return list(Program("\n".join(f"/*{16 * n:04x}*/  {x} ;  /* 0x0 */" for n, x in enumerate(lines))).faults())


@pytest.mark.parametrize("earlier", ["NOP", "ULDC UR5, c[0x0][0x538]"])
def test_a_descriptor_from_another_branch(earlier):
    assert faults(earlier, DESCRIBE[2], "@P0 BRA #6", DESCRIBE[0], PRODUCT, PRODUCT) == [
        "the product at 0x60 lacks a descriptor"
    ]
    assert not faults(earlier, DESCRIBE[2], DESCRIBE[0], "@P0 BRA #6", PRODUCT, PRODUCT)


def test_descriptors_may_be_derived_in_loops_and_ahead_of_a_switch():
    subtracted = ["UMOV UR9, 0x7fffffdf", "UIADD3.64 UR6, UR10, -UR8, URZ"]
    assert not faults(DESCRIBE[0], *subtracted, PRODUCT, "UIADD3.64 UR4, UR4, 0x2, URZ", "@P0 BRA #4")
    assert not faults(*DESCRIBE, "BRX R8 -0x50", PRODUCT)
    assert faults(*DESCRIBE[1:], "BRX R8 -0x40", PRODUCT)


def test_only_a_product_of_8_columns_needs_no_stride():
    describe = "UMOV UR7, 0x40000000"
    assert not faults(describe, FROM_REGISTERS.replace("64x64", "64x8"))
    assert faults(describe, FROM_REGISTERS) and faults(FROM_REGISTERS.replace("64x64", "64x8"))


@pytest.mark.parametrize(("register", "lost"), [("R122", True), ("R124", False)])
def test_an_operand_that_its_loop_overwrites(register, lost):
    loop = [FROM_REGISTERS, f"F2FP.F16.F32.PACK_AB {register}, R25, R24", "@P0 BRA #5"]
    found = faults(*DESCRIBE, "LDSM.16.M88.4 R120, [R6+UR8]", *loop)
    assert found == ["the product at 0x50 loses its operand in R122"] * lost


def test_a_barrier_that_the_loader_is_not_given():
    def kernel(*handed):
        made = [f"%{x} = ttg.local_alloc : () -> !ttg.memdesc<2x1xi64, #shared, #smem, mutable>" for x in ("a", "a_1")]
        made.append("%notices = ttg.local_alloc : () -> !ttg.memdesc<2x1xi32, #shared, #smem, mutable>")
        return "\n".join([*made, f"ttg.warp_specialize({', '.join(handed)}) attributes {{}}" if handed else ""])

    assert unused_barriers(kernel("%K", "%a_1")) == ["%a"]
    assert not unused_barriers(kernel("%a", "%K", "%a_1")) and not unused_barriers(kernel())
