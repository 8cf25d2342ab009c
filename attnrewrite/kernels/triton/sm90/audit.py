"""Reads a compiled kernel for three faults that give wrong results on Hopper.

- Triton gives the shared memory of a barrier that is never used to other data, but still initialises the barrier. That
  is undefined, and on an H100 it now and then destroys the data.
- ptxas 12.8 may compute the descriptor of an operand in shared memory on one branch, and use it on another.
- ptxas 12.8 to 13.0 may give the registers of an operand that a loop keeps to another value within that loop.

The skeleton avoids what is known to provoke them. But each spec makes a new kernel, so each is read before it runs.
"""

from __future__ import annotations

import logging
import re
import subprocess
import tempfile
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ....runtime.faults import Rejected

log = logging.getLogger("attnrewrite")
LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(\S+) ?(.*?) ?;")
REGISTER = re.compile(r"U?R\d+")
BARRIERS = re.compile(r"(%\S+) = ttg\.local_alloc .*?memdesc<\d+x1xi64,")
LAYOUT_WORDS = 0x40000040, 0x80000020, 0xC0000010  # the upper word of a descriptor, for each swizzle
NARROW_WORDS = 0x40000000, 0x80000000  # those for a product of 8 columns, which need no stride
COPIES = ("MOV", "IMAD.MOV", "LDL")


class Instruction(NamedTuple):
    address: int
    guarded: bool
    opcode: str
    operands: list[str]

    @property
    def results(self) -> list[str]:
        """The registers that it writes. A predicate may stand ahead of them."""
        first = self.operands[self.opcode.startswith(("LOP3", "ULOP3", "SHFL", "R2UR")) and "P" in self.operands[0]]
        if not REGISTER.fullmatch(first) or self.opcode.startswith("BRX"):
            return []
        if shape := re.match(r"[HIQ]GMMA\.64x(\d+)", self.opcode):
            return _span(first, int(shape[1]) // 2)
        four, two = re.search(r"\.128|LDSM.*\.4$", self.opcode), re.search(r"\.64|WIDE|CS2R$|LDSM.*\.2$", self.opcode)
        return _span(first, 4 if four else 2 if two else 1)

    @property
    def successors(self) -> list[int]:
        jumps = self.opcode.startswith("BRA")
        ends = self.opcode.startswith(("EXIT", "BRX")) or (jumps and len(self.operands) == 1)
        targets = [int(self.operands[-1], 16)] if jumps else []
        return targets if ends and not self.guarded else [*targets, self.address + 16]


Words = tuple[int, ...]


def _is_one_of(words: Words, operand: str) -> bool:
    """Whether the operand is one of the words, which the assembler may have negated or inverted to subtract."""
    word = int(operand, 16) if "0x" in operand[:3] else 0
    return any(x % 2**32 in words for x in (word, -word, ~word))


def _span(first: str, count: int) -> list[str]:
    file, number = first.split("R")
    return [f"{file}R{int(number) + n}" for n in range(count)]


class Program:
    def __init__(self, listing: str) -> None:
        self.code = [Instruction(int(a, 16), bool(g), op, x.split(", ")) for a, g, op, x in LINE.findall(listing)]
        self.results = [x.results for x in self.code]
        self._known: dict[tuple[int, str, Words], bool] = {}
        self.before: list[list[int]] = [[] for _ in self.code]
        places, reached = {x.address: n for n, x in enumerate(self.code)}, set[int]()
        switches = [n for n, x in enumerate(self.code) if x.opcode.startswith("BRX")]
        for start in (n for n in range(len(self.code)) if n not in reached):
            self.before[start] += switches if start else []  # which send each warp to its part
            pending = [start]
            while pending:
                if (n := pending.pop()) not in reached:
                    reached.add(n)
                    for successor in (places[a] for a in self.code[n].successors if a in places):
                        self.before[successor].append(n)
                        pending.append(successor)

    def writers(self, place: int, register: str) -> set[int]:
        """The instructions whose result the one at `place` may find in the register. The first stands for none."""
        found, seen, pending = set[int](), set[int](), list(self.before[place])
        while pending:
            if (n := pending.pop()) not in seen:
                seen.add(n)
                if register in self.results[n] or n == 0:
                    found.add(n)
                if n not in found or self.code[n].guarded:
                    pending += self.before[n]
        return found

    def holds_layout(self, place: int, register: str, words: Words) -> bool:
        """Whether it stems from the constant upper word of a descriptor, on every path."""
        if (key := (place, register, words)) not in self._known:
            self._known[key] = True  # for a path that comes round to here
            writers = self.writers(place, register)
            self._known[key] = 0 not in writers and all(self._gives_layout(n, register, words) for n in writers)
        return self._known[key]

    def _gives_layout(self, place: int, register: str, words: Words) -> bool:
        x, word = self.code[place], self.results[place].index(register)
        if x.opcode.startswith("LDL") or any(_is_one_of(words, operand) for operand in x.operands):
            return True
        sources = REGISTER.findall(" ".join(x.operands))[1:]
        return any(self.holds_layout(place, _span(source, 2)[bool(word)], words) for source in sources)

    def faults(self) -> Iterator[str]:
        for n, x in enumerate(self.code):
            if not (descriptors := re.search(r"gdesc\[(UR\d+)", " ".join(x.operands))):
                continue
            left, upper_words = REGISTER.match(x.operands[1]), _span(descriptors[1], 4)[1::2]
            words = LAYOUT_WORDS + (NARROW_WORDS if ".64x8x" in x.opcode else ())
            if not all(self.holds_layout(n, word, words) for word in upper_words[bool(left) :]):
                yield f"the product at {x.address:#x} lacks a descriptor"
            for register in _span(left[0], 4) if left else ():
                opcodes = [self.code[writer].opcode for writer in self.writers(n, register) - {0}]
                if len({opcode.startswith("LDSM") for opcode in opcodes if not opcode.startswith(COPIES)}) > 1:
                    yield f"the product at {x.address:#x} loses its operand in {register}"


@cache
def disassembler() -> str | None:
    import triton

    try:
        return str(triton.knobs.nvidia.cuobjdump.path)
    except RuntimeError:  # a build of Triton without it
        return None


def check(kernel: Any) -> None:
    """Takes what Triton compiled."""
    if unused := unused_barriers(kernel.asm["ttgir"]):
        raise Rejected(f"{kernel.name} has barriers that its loader does not use: {', '.join(unused)}")
    if "wgmma" in kernel.asm["ptx"] and (fault := first_fault(kernel.asm["cubin"])):
        raise Rejected(f"ptxas miscompiled {kernel.name}: {fault}")


def unused_barriers(ttgir: str) -> list[str]:
    """In a kernel with a loader warp. What is handed to that warp keeps its memory until the kernel ends."""
    handed = re.search(r"ttg\.warp_specialize\((.*?)\)", ttgir)
    return sorted(set(BARRIERS.findall(ttgir)) - set(handed[1].split(", "))) if handed else []


@lru_cache(maxsize=256)
def first_fault(cubin: bytes) -> str | None:
    if (tool := disassembler()) is None:
        return None
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        done = subprocess.run([tool, "-sass", file.name], text=True, capture_output=True)
    if not LINE.search(done.stdout):
        log.warning("a kernel runs unchecked, because cuobjdump cannot read it: %s", done.stderr.strip())
    return next(Program(done.stdout).faults(), None)
