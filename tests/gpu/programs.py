"""Seeded random programs, in one family for each way in which the Triton kernels share out their work."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.helpers import INF, grid
from tests.jagged import programs as jagged
from tests.kernels.cases import near

LARGE = 2**26  # scores; from here on every scheme uses TMA
HALVES = torch.bfloat16, torch.float16
BLOCK = 200  # of a stored mask: whole tiles fit inside, and its edges cut others


@dataclass
class Program:
    description: str
    function: Callable
    calls: list[tuple]  # the arguments of each; with several, the lengths differ
    schemes: set[str]  # that must run, on a Hopper GPU
    kernel: str = "triton"
    dropout: bool = False
    frozen: bool = False


class Draw(random.Random):
    def __init__(self, family, seed):
        super().__init__(f"{family} {seed}")
        self.turn = seed

    def in_turn(self, options):
        """Successive seeds go through all options, and all pairs from two lists of coprime lengths."""
        return list(options)[self.turn % len(options)]


MASKS = {
    "causal": lambda i, j, lengths, stored: j <= i,
    "window": lambda i, j, lengths, stored: (i - j).abs() < 300,
    "padded keys": lambda i, j, lengths, stored: j < lengths,
    "padded on the left": lambda i, j, lengths, stored: j >= j.size(0) - lengths,
    "padded queries": lambda i, j, lengths, stored: (i < lengths) & (j < lengths),
    "documents": lambda i, j, lengths, stored: i // (lengths // 3 + 1) == j // (lengths // 3 + 1),
    "stored blocks": lambda i, j, lengths, stored: stored,
}
WEIGHTS = {
    "softmax": lambda s, keep: s.masked_fill(~keep, -INF).softmax(-1),
    "filled softmax": lambda s, keep: s.masked_fill(~keep, -1e4).softmax(-1),
    "capped softmax": lambda s, keep: (torch.tanh(s / 8) * 8).masked_fill(~keep, -3e4).softmax(-1),
    "silu": lambda s, keep: F.silu(s) / 64 * keep,
    "sigmoid": lambda s, keep: s.sigmoid() / 64 * keep,
}


def padded(draw, device, shape, dim, dtype, schemes, dynamic=False, dropout=0.0, weights=None, masks=None, bias=None):
    """One sample has no keys, and in a stored mask one head has none. `bias` is None, "fixed" or "learned".

    With dynamic lengths the scale becomes an argument, unless it comes from a shape, as one pass and the relay need.
    `dim` may be a pair, for keys and for values.
    """
    dim, value_dim = dim if isinstance(dim, tuple) else (dim, dim)
    (batch, heads, queries, keys), weights = shape, weights or draw.in_turn(WEIGHTS)
    masks, group = masks or draw.sample(list(MASKS), draw.choice([1, 1, 2])), draw.choice([1, 1, heads])
    group = 1 if "pooled" in schemes else group

    def attention(q, k, v, lengths, stored, table):
        i, j = torch.arange(q.size(2), device=device)[:, None], torch.arange(k.size(2), device=device)
        first, *others = (MASKS[name](i, j, lengths, stored) for name in masks)
        keep = first & others[0] if others else first
        s = q @ k.repeat_interleave(group, 1).mT * (q.size(3) if schemes & {"one_pass", "relay"} else dim) ** -0.5
        s = s + (table if bias == "learned" else table.detach()) if bias else s
        w = WEIGHTS[weights](s, keep | (j == 0) if weights == "softmax" else keep)
        return (F.dropout(w, dropout) if dropout else w) @ v.repeat_interleave(group, 1)

    def arguments(queries, keys):
        q = torch.randn(batch, heads, queries, dim, device=device, dtype=dtype)
        k, v = (torch.randn(batch, heads // group, keys, n, device=device, dtype=dtype) for n in (dim, value_dim))
        lengths = torch.randint(keys // 8, keys + 1, (batch, 1, 1, 1), device=device)
        blocks = torch.rand(heads, queries // BLOCK + 1, keys // BLOCK + 1, device=device) < 0.4
        lengths[1], blocks[1:2] = 0, False
        stored = blocks.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)[:, :queries, :keys].contiguous()
        return q, k, v, lengths, stored, torch.randn((queries, keys) if bias else 1, device=device, dtype=dtype)

    calls = [arguments(queries + more * (queries > 64), keys + more) for more in ([0, 77, 128] if dynamic else [0])]
    description = f"{weights} {masks} {shape} dim {dim}/{value_dim} group {group} {dtype} bias {bias}"
    return Program(description, attention, calls, schemes, dropout=bool(dropout))


def large_shape(draw, scores):
    batch, heads, ratio = draw.choice([2, 3, 8]), draw.choice([1, 2, 6]), draw.choice([1, 1, 0.3, 3])
    lengths = [int((scores / batch / heads * x) ** 0.5) + 1 for x in (ratio, 1 / ratio)]
    return batch, heads, *(-(-n // 128) * 128 if draw.random() < 0.3 else n for n in lengths)


def hopper(draw, device, scores=LARGE, **more):
    dim, bias = draw.in_turn([64, 128, 40, 80, 32, 72]), draw.choice([None, None, None, "fixed"])
    masks = [draw.choice(list(MASKS)[:-1])] if bias else None  # these kernels read one matrix at most
    shape, dtype = large_shape(draw, scores), draw.choice(HALVES)
    return padded(draw, device, shape, dim, dtype, {"hopper"}, masks=masks, bias=bias, **more)


def strips(draw, device, scores=LARGE, **more):
    """The forward pass takes such keys in three strips, or stores such an output in parts."""
    dims = draw.in_turn([(192, 128), (256, 256), (96, 96), (160, 160), (256, 64), (64, 200), (136, 128)])
    bias = draw.choice([None, None, "fixed"])
    masks = [draw.choice(["causal", "padded keys", "padded on the left"] + ["stored blocks"] * (not bias))]
    return padded(
        draw, device, large_shape(draw, scores), dims, draw.choice(HALVES), {"hopper"}, masks=masks, bias=bias, **more
    )


def relay(draw, device, scores=LARGE, **more):
    """Without a softmax, it takes only bfloat16."""
    dims = draw.in_turn([(256, 256), (128, 128), (192, 128), (80, 80), (64, 200), (128, 64), (160, 160)])
    weights, bias = draw.in_turn(WEIGHTS), draw.choice([None, None, "fixed"])
    masks = [draw.choice(list(MASKS)[:-1])] if bias else None
    dtype = draw.choice(HALVES) if "softmax" in weights else torch.bfloat16
    settings = {"weights": weights, "masks": masks, "bias": bias, **more}
    return padded(draw, device, large_shape(draw, scores), dims, dtype, {"relay"}, **settings)


def one_pass(draw, device, scores=LARGE, dropout=0.0, **more):
    """Wide heads leave it no registers for dropout or a bias matrix."""
    dim, weights = 64 if dropout else draw.in_turn([128, 64, 96, 40]), draw.in_turn(WEIGHTS)
    bias = draw.choice([None, None, "fixed"]) if dim <= 64 else None
    masks = [draw.choice(list(MASKS)[:-1])] if bias else None
    settings = {"weights": weights, "masks": masks, "bias": bias, "dropout": dropout, **more}
    return padded(draw, device, large_shape(draw, scores), dim, draw.choice(HALVES), {"one_pass"}, **settings)


def empty_key_blocks(draw, device, scores=LARGE, scheme="hopper"):
    """Many blocks of keys have no work, so programs draw one item straight after another."""
    keys, weights = draw.randint(9000, 11000), draw.in_turn(["sigmoid", "silu"])
    shape, mask = (3, 1, scores // keys // 3 + 65, keys), draw.choice(["padded keys", "padded on the left"])
    return padded(draw, device, shape, 64, torch.bfloat16, {scheme}, weights=weights, masks=[mask])


def staged_bias(draw, device, scores=LARGE):
    """A bias comes through a ring of shared memory, whose loader waits to refill each slot the moment it is free."""
    dim, mask = draw.in_turn([64, 128]), draw.in_turn(["documents", "documents", "causal", "causal"])
    shape, dtype = large_shape(draw, scores), draw.choice(HALVES)
    return padded(draw, device, shape, dim, dtype, {"hopper"}, masks=[mask], bias="fixed")


def plain(draw, device, scores=LARGE, **more):
    dim, dtype = draw.in_turn([(32, torch.bfloat16), (256, torch.float16), (160, torch.bfloat16), (64, torch.float32)])
    shape, bias = large_shape(draw, scores // 16 if dtype == torch.float32 else scores), draw.choice([None, "learned"])
    return padded(draw, device, shape, dim, dtype, {"plain"}, bias=bias, **more)


def split(draw, device, scores=LARGE, **more):
    shape = (
        draw.choice([2, 5]),
        draw.choice([1, 4, 8]),
        draw.choice([1, 1, 3]),
        draw.randint(1, 8) * scores // 2**15 + 600,
    )
    masks = [draw.choice(["padded keys", "padded on the left", "stored blocks"])]
    return padded(draw, device, shape, draw.choice([64, 128]), draw.choice(HALVES), {"split"}, masks=masks, **more)


def split_with_full_blocks(draw, device, scores=LARGE):
    """The queries fill a block's registers, so more warps merge its parts. One sample's rows are all fills."""
    queries, dim = draw.in_turn([(20, 256), (61, 128), (33, 64), (9, 192)])
    shape, weights = (2, 2, queries, scores // 2**14 + 600), draw.in_turn(["filled softmax", "softmax", "silu"])
    return padded(draw, device, shape, dim, draw.choice(HALVES), {"split"}, weights=weights, masks=["padded keys"])


def wide(draw, device, scores=LARGE, **more):
    dim, bias = draw.in_turn([512, (576, 512), 320]), draw.choice([None, "learned"])
    shape = large_shape(draw, scores // 4)
    return padded(draw, device, shape, dim, draw.choice(HALVES), {"wide", "chunks"}, bias=bias, **more)


def teams(draw, device, scores=LARGE):
    """An odd batch of short rows, which all add the same learned bias."""
    shape = 135 if scores < LARGE else 301, 2, draw.randint(130, 200), draw.randint(130, 330)
    masks, weights = [draw.in_turn(["padded keys", "window", "padded on the left"])], draw.in_turn(list(WEIGHTS)[:2])
    dim, dtype = draw.choice([16, 32]), draw.choice(HALVES)
    return padded(draw, device, shape, dim, dtype, {"teams"}, weights=weights, masks=masks, bias="learned")


def pooled(draw, device, scores=LARGE):
    shape = draw.randint(3, 9) + scores // 2**17, 4, draw.choice([16, 49, 64]), draw.choice([30, 49, 64])
    bias = draw.choice([None, "learned"])
    return padded(draw, device, shape, draw.choice([32, 64]), draw.choice(HALVES), {"pooled"}, bias=bias)


def sparse(draw, device, scores=LARGE):
    shape = 2, 2, draw.randint(70, 300), draw.randint(300, 500)
    program = padded(draw, device, shape, 64, draw.choice(HALVES), set(), weights="softmax", masks=["padded keys"])
    program.kernel = "csr"
    return program


def boxes(draw, device, scores=LARGE, scheme="hopper", dims=(64, 128, 32)):
    """Neighbours on an image or in a video, which the kernels visit in boxes. Some grids leave gaps in those."""
    sides = draw.in_turn([[24, 96], [6, 20, 28]]) if scores == LARGE else [16, 64]
    sides = [n + draw.choice([0, 0, 1, 3]) for n in sides]
    reach, dim, length = draw.randint(2, 3), draw.in_turn(dims), math.prod(sides)
    batch, group = draw.choice([1, 3]), draw.choice([1, 2])
    heads, heads_last = group * math.ceil(scores / batch / group / length**2), draw.random() < 0.5

    def attention(q, k, v):
        keep = near(sides, [reach] * len(sides))(*grid(q, k))
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        return (q @ k.mT * dim**-0.5).masked_fill(~keep, -INF).softmax(-1) @ v

    dtype = draw.choice(HALVES)
    tokens = [torch.randn(batch, length, heads // n, dim, device=device, dtype=dtype) for n in (1, group, group)]
    tokens = [x.transpose(1, 2) if heads_last else x.transpose(1, 2).contiguous() for x in tokens]
    description = f"{batch} x {heads} x {sides} reach {reach} dim {dim} group {group} heads last {heads_last} {dtype}"
    return Program(description, attention, [tuple(tokens)], {scheme})


def sequences(draw, device, scores=LARGE, dynamic=False, dims=(64, 128, 32), scheme="hopper"):
    """Jagged, with an empty sequence, one of a single token, and one that fills the padded length."""
    batch, heads, dim, dtype = (
        draw.choice([6, 20]),
        draw.choice([2, 4]),
        draw.in_turn(dims),
        draw.choice(HALVES),
    )
    limit, softmax = int((scores / batch / heads) ** 0.5) + 2, draw.in_turn([False, True])
    dtype = torch.bfloat16 if scheme == "relay" and not softmax else dtype

    def weigh(s, offsets):
        at = torch.arange(limit, device=device)
        keep = jagged.is_real(offsets, limit)[:, None, None] & (at <= at[:, None])
        return WEIGHTS["filled softmax" if softmax else "silu"](s, keep)

    def arguments():
        lengths = draw.sample([0, 1, limit, *(draw.randint(1, limit) for _ in range(batch - 3))], batch)
        tokens = (x.to(device, dtype) for x in jagged.tokens(sum(lengths), heads, dim, dim))
        return *tokens, jagged.offsets_of(lengths).to(device)

    description = f"softmax {softmax} {batch} x {heads} x {limit} dim {dim} {dtype}"
    calls = [arguments() for _ in range(3 if dynamic else 1)]
    return Program(description, jagged.around(weigh, limit), calls, {scheme})


def short_sequences(draw, device, scores=LARGE, scheme="hopper"):
    """Hundreds of them, so that many rows of the work list stay unused."""
    limit, dim, dtype = draw.choice([70, 128]), draw.in_turn([64, 128]), draw.choice(HALVES)
    lengths = [draw.randint(0, limit) for _ in range(scores // limit**2 // 8)]

    def weigh(s, offsets):
        return WEIGHTS["filled softmax"](s, jagged.is_real(offsets, limit)[:, None, None])

    tokens = (x.to(device, dtype) for x in jagged.tokens(sum(lengths), 4, dim, dim))
    calls = [(*tokens, jagged.offsets_of(lengths).to(device))]
    return Program(f"{len(lengths)} x {limit} dim {dim} {dtype}", jagged.around(weigh, limit), calls, {scheme})


def frozen_documents(draw, device, scores=LARGE):
    """They run as jagged sequences. One has a single token."""
    length, dim, causal = int((scores / 4) ** 0.5) + 3, draw.in_turn([128, 64]), draw.in_turn([True, False, True])
    starts = torch.tensor(sorted([5, 6, *draw.sample(range(7, length), length // 700)]), device=device)
    ids = torch.bucketize(torch.arange(length, device=device), starts)

    def attention(q, k, v):
        (i, j), same = grid(q, k), ids[:, None] == ids
        return WEIGHTS["softmax"](q @ k.mT * dim**-0.5, same & (j <= i) if causal else same) @ v

    calls = [tuple(with_tokens(draw, device, (1, 4, length, length), dim))]
    return Program(f"{starts.tolist()} dim {dim} causal {causal}", attention, calls, {"hopper"}, frozen=True)


def with_tokens(draw, device, shape, dim, dtype=None):
    batch, heads, queries, keys = shape
    dtype = dtype or draw.choice(HALVES)
    return [torch.randn(batch, heads, n, dim, device=device, dtype=dtype) for n in (queries, keys, keys)]


def buckets(draw, device, scores=LARGE, dynamic=False):
    """A learned table of the distance, beside a mask of padding that is added as data."""
    (batch, heads, queries, keys), dim = large_shape(draw, scores), draw.in_turn([64, 32, 128])
    fill = draw.in_turn([-1e4, -3e38])

    def attention(q, k, v, table, padding):
        i, j = grid(q, k)
        bias = table.float()[((j - i).abs() + 0.5).log2().long() + 16 * (j > i)].permute(2, 0, 1).to(q.dtype)
        return (q @ k.mT * q.size(3) ** -0.5 + bias + padding.detach()).softmax(-1) @ v

    def arguments(more):
        tokens = with_tokens(draw, device, (batch, heads, queries + more, keys + more), dim, torch.bfloat16)
        padded = torch.arange(keys + more, device=device) > torch.randint(keys, (batch, 1, 1, 1), device=device)
        return *tokens, *(x.bfloat16() for x in (torch.randn(32, heads, device=device), padded * fill))

    calls = list(map(arguments, [0, 77, 128] if dynamic else [0]))
    return Program(f"{batch} x {heads} x {queries} x {keys} dim {dim} fill {fill}", attention, calls, {"hopper"})


def rows_and_columns(draw, device, scores=LARGE):
    """Biases that become features. One row of the grid is masked."""
    (rows, columns), dim = draw.in_turn([(14, 14), (31, 50), (64, 20)]), draw.in_turn([64, 80])
    shape = 2, scores // (rows * columns) ** 2 // 2 + 1, rows * columns, rows * columns

    def attention(q, k, v, by_row, by_column):
        bias = (by_row[..., None] + by_column[..., None, :]).flatten(-2)
        return (q @ k.mT * dim**-0.5 + bias).softmax(-1) @ v

    biases = [torch.randn(*shape[:3], n, device=device, dtype=torch.bfloat16) for n in (rows, columns)]
    biases[0][:, :, ::3, 2] = -INF
    calls = [(*with_tokens(draw, device, shape, dim, torch.bfloat16), *biases)]
    return Program(f"{shape} {rows} x {columns} dim {dim}", attention, calls, {"hopper", "relay"})


def chosen_blocks(draw, device, scores=LARGE, dynamic=False):
    """A small mask of blocks that is never expanded. One head has none."""
    (batch, heads, queries, keys), dim = large_shape(draw, scores), draw.in_turn([128, 64])
    side, causal = draw.in_turn([128, 64, 192]), draw.random() < 0.5

    def attention(q, k, v, blocks):
        i, j = grid(q, k)
        repeats = 128 if dynamic else side  # which would be dynamic too
        keep = blocks.repeat_interleave(repeats, 2).repeat_interleave(repeats, 3)[:, :, : q.size(2), : k.size(2)]
        return WEIGHTS["filled softmax"](q @ k.mT * q.size(3) ** -0.5, keep & (j <= i) if causal else keep) @ v

    def arguments(more):
        blocks = torch.rand(batch, heads, (queries + more) // side + 2, (keys + more) // side + 2, device=device) < 0.4
        blocks[0, 0] = False
        return *with_tokens(draw, device, (batch, heads, queries + more, keys + more), dim, torch.bfloat16), blocks

    calls = list(map(arguments, [0, 77, 128] if dynamic else [0]))
    return Program(f"{batch} x {heads} x {queries} x {keys} side {side} causal {causal}", attention, calls, {"hopper"})


def bias_for_each_score(draw, device, scores=LARGE):
    """Its gradient is stored, not added."""
    shape, causal = large_shape(draw, scores), draw.in_turn([False, True])

    def attention(q, k, v, bias):
        i, j = grid(q, k)
        return WEIGHTS["softmax"](q @ k.mT / 8 + bias, j <= (i if causal else k.size(2))) @ v

    tokens = with_tokens(draw, device, shape, 64)
    return Program(f"{shape} causal {causal}", attention, [(*tokens, tokens[0].new_empty(shape).normal_())], {"plain"})


def varied(family, **more):
    return lambda *arguments: family(*arguments, **more)


FAMILIES = {  # each with its number of programs
    "hopper_dynamic": (varied(hopper, dynamic=True), 6),
    "hopper": (hopper, 30),
    "hopper_dropout": (varied(hopper, dropout=0.2), 3),
    "strips_dynamic": (varied(strips, dynamic=True), 2),
    "strips": (strips, 10),
    "strips_dropout": (varied(strips, dropout=0.2), 2),
    "strips_jagged": (varied(sequences, dims=[192, 256]), 2),
    "relay_dynamic": (varied(relay, dynamic=True), 2),
    "relay": (relay, 8),
    "relay_dropout": (varied(relay, dropout=0.2), 2),
    "relay_jagged": (varied(sequences, dims=[128, 256], scheme="relay"), 2),
    "empty_key_blocks": (empty_key_blocks, 3),
    "one_pass_dynamic": (varied(one_pass, dynamic=True), 4),
    "one_pass": (one_pass, 12),
    "one_pass_dropout": (varied(one_pass, dropout=0.2), 2),
    "one_pass_empty_key_blocks": (varied(empty_key_blocks, scheme="one_pass"), 2),
    "staged_bias": (staged_bias, 4),
    "buckets_dynamic": (varied(buckets, dynamic=True), 1),
    "buckets": (buckets, 4),
    "rows_and_columns": (rows_and_columns, 3),
    "chosen_blocks_dynamic": (varied(chosen_blocks, dynamic=True), 1),
    "chosen_blocks": (chosen_blocks, 5),
    "bias_for_each_score": (bias_for_each_score, 2),
    "jagged_dynamic": (varied(sequences, dynamic=True), 3),
    "jagged": (sequences, 6),
    "long_sequences_dynamic": (varied(sequences, dims=[128], dynamic=True), 1),
    "long_sequences": (varied(sequences, dims=[128, 96, 72]), 3),
    "short_sequences": (short_sequences, 2),
    "plain_short_sequences": (varied(short_sequences, scheme="plain"), 1),
    "frozen_documents": (frozen_documents, 3),
    "plain_dynamic": (varied(plain, dynamic=True), 2),
    "plain": (plain, 8),
    "plain_dropout": (varied(plain, dropout=0.2), 2),
    "split_dynamic": (varied(split, dynamic=True), 2),
    "split": (split, 5),
    "split_with_a_bias": (varied(split, bias="fixed"), 3),
    "split_with_full_blocks": (split_with_full_blocks, 4),
    "pooled": (pooled, 4),
    "wide_dynamic": (varied(wide, dynamic=True), 1),
    "wide": (wide, 4),
    "teams": (teams, 3),
    "boxes": (boxes, 4),
    "one_pass_boxes": (varied(boxes, scheme="one_pass", dims=[128, 64]), 2),
    "relay_boxes": (varied(boxes, scheme="relay", dims=[256, 128]), 2),
    "plain_boxes": (varied(boxes, scheme="plain"), 2),
    "plain_jagged": (varied(sequences, scheme="plain"), 2),
    "sparse": (sparse, 2),
}


def build(family, seed, device="cuda", scores=LARGE):
    torch.manual_seed(seed)
    return FAMILIES[family][0](Draw(family, seed), device, scores)
