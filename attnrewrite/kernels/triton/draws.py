"""The dropout of `skeleton/dropout.py` in PyTorch's operators, for the check of a kernel's first run."""

from __future__ import annotations

import torch
from torch import Tensor

from ...runtime.first_run.sample import Piece
from .codegen.source import dropout_constants

WORD = 2**32 - 1
PHILOX_ROUNDS, PHILOX_FACTORS, PHILOX_STEPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def dropout_factors(seed: Tensor, rate: float, heads: int, piece: Piece) -> Tensor:
    row_key, column_key = _philox(int(seed), piece.b * heads + piece.h)
    i = torch.arange(piece.first, piece.first + piece.rows, device=seed.device)[:, None]
    j = torch.arange(piece.keys, device=seed.device)
    bits, constants = _scramble(_scramble(i ^ row_key) + _times(j ^ column_key, 0x61C88647)), dropout_constants(rate)
    return (bits >> 1 >= constants["DROP_BELOW"]).double() * constants["DROP_SCALE"]


def _philox(seed: int, counter: int) -> list[int]:
    """The first two words of Philox 4x32, as `tl.randint4x` gives them."""
    words, keys = [counter & WORD, counter >> 32, 0, 0], [seed & WORD, seed >> 32 & WORD]
    for _ in range(PHILOX_ROUNDS):
        first, second = PHILOX_FACTORS[0] * words[0], PHILOX_FACTORS[1] * words[2]
        words = [second >> 32 ^ words[1] ^ keys[0], second & WORD, first >> 32 ^ words[3] ^ keys[1], first & WORD]
        keys = [key + step & WORD for key, step in zip(keys, PHILOX_STEPS, strict=True)]
    return words[:2]


def _times(x: Tensor, factor: int) -> Tensor:
    """Modulo 2^32. The factor is taken as a signed word, so that the product fits in int64."""
    return x * (factor - (factor >> 31 << 32)) & WORD


def _scramble(x: Tensor) -> Tensor:
    x = x & WORD
    x = _times(x ^ x >> 16, 0x7FEB352D)
    x = _times(x ^ x >> 15, 0x846CA68B)
    return x ^ x >> 16
