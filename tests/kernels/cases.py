"""One plain attention for each feature of a kernel. A case returns a function and its float32 CPU arguments."""

import torch

from tests.helpers import INF, grid, padding, qkv, scores

CASES = {}
LONG = 200  # several tiles, a ragged last one, and enough for a tile map


def case(build):
    CASES[build.__name__] = build
    return build


def small(n=LONG, m=None, **shape):
    return qkv(n, m, **{"heads": 2, "batch": 1} | shape)


def masked_by(keep, fill=-INF):
    return lambda q, k, v, *rest: scores(q, k).masked_fill(~keep(*grid(q, k), *rest), fill).softmax(-1) @ v


def added(q, k, v, bias):
    return (scores(q, k) + bias).softmax(-1) @ v


def left_padded(fill, n=LONG):
    keep = torch.ones(n, n, dtype=torch.bool).tril() & ~padding([0, 150], n)
    return torch.where(keep, 0.0, fill)


@case
def dense():
    return lambda q, k, v: scores(q, k).softmax(-1) @ v, small(70, 130)


@case
def causal():
    return masked_by(lambda i, j: j <= i), small()


@case
def causal_from_the_last_key():
    return masked_by(lambda i, j: j <= i + 130), small(70, LONG)


@case
def causal_with_more_keys():
    return masked_by(lambda i, j: j <= i), small(40, 70)


@case
def causal_with_more_queries():
    return masked_by(lambda i, j: j <= i), small(70, 20)


@case
def window_that_misses_the_first_and_last_queries():
    return masked_by(lambda i, j: (j <= i - 10) & (j >= i - 30)), small(100, 60)


@case
def prefix():
    return masked_by(lambda i, j, n: (j <= i) | ((i < n) & (j < n))), (
        *small(70, batch=2),
        padding([9, 40], 70).sum(-1, True),
    )


@case
def grouped_heads_in_a_window():
    def f(q, k, v):
        attend = masked_by(lambda i, j: (j <= i + 30) & (j > i))
        return attend(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))

    return f, small(40, 70, heads=4, kv_heads=2)


def alibi(distance, keep):
    def f(q, k, v):
        i, j = grid(q, k)
        slopes = 0.25 ** torch.arange(1, 3, device=q.device).view(-1, 1, 1)
        s = scores(q, k) + slopes * distance(i, j)
        return s.masked_fill(~keep(i, j), -INF).softmax(-1).to(v.dtype) @ v

    return f, small(40, 70)


CASES["causal_alibi"] = lambda: alibi(lambda i, j: j - i, lambda i, j: j <= i)
CASES["two_sided_alibi"] = lambda: alibi(lambda i, j: -(i + 30 - j).abs(), lambda i, j: j >= i)
CASES["alibi_from_the_first_key"] = lambda: alibi(lambda i, j: -(i - j).abs(), lambda i, j: j >= i)


@case
def window():
    return masked_by(lambda i, j: (i - j).abs() < 100), small(330, heads=1)


@case
def rows_without_keys():
    def f(q, k, v):
        i, j = grid(q, k)
        return scores(q, k).masked_fill(j > i - 70, -INF).softmax(-1).nan_to_num(0.0) @ v

    return f, small()


@case
def nan_rows_cleaned():
    q, k, v = small(40)
    q[0, 0, 3] = torch.nan
    return lambda q, k, v: scores(q, k).softmax(-1).nan_to_num(0.0) @ v, (q, k, v)


@case
def chunks_by_formula():
    return masked_by(lambda i, j: ((i - 4) // 70 >= (j - 4) // 70) & ((i - j) % 150 != 7)), small()


@case
def formula_beyond_32_bits():
    return masked_by(lambda i, j: (i * 1_000_003_000 + j * 70_000_001) % 7 > 1), small(40)


@case
def padding_as_data():
    return masked_by(lambda i, j, keep: keep & (j <= i)), (*small(batch=2, heads=1), padding([LONG, 70], LONG))


@case
def blocks_per_head():
    layout = (torch.rand(2, 4, 4) < 0.4) | torch.eye(4, dtype=torch.bool)
    keep = layout.repeat_interleave(64, 1).repeat_interleave(64, 2)[:, :LONG, :LONG]
    return masked_by(lambda i, j, keep: keep), (*small(), keep)


@case
def small_mask_of_blocks():
    def keep(i, j, layout):
        return layout.repeat_interleave(64, 1).repeat_interleave(64, 2)[:, :LONG, :LONG] & (j <= i + 20)

    return masked_by(keep), (*small(), (torch.rand(2, 4, 4) < 0.4) | torch.eye(4, dtype=torch.bool))


@case
def learned_buckets():
    def f(q, k, v, table):
        i, j = grid(q, k)
        bucket = ((j - i).abs() + 1.0).log2().long() + 8 * (j > i)
        return added(q, k, v, torch.nn.functional.embedding(bucket, table).permute(2, 0, 1))

    return f, (*small(130, 90, batch=2), torch.randn(16, 2))


@case
def documents():
    return masked_by(lambda i, j, ids: (ids[:, None] == ids) & (j <= i)), (*small(), torch.arange(LONG) // 90)


@case
def integers_near_their_limits():
    lowest, highest = torch.iinfo(torch.int64).min, torch.iinfo(torch.int64).max
    ids = torch.tensor([highest, lowest, -(2**62) - 5, 2**62 + 7])[torch.arange(LONG) // 64]
    times = torch.arange(LONG) // 64 * 2**32  # whose squared differences wrap to zero

    def keep(i, j, ids, times):
        return (ids[:, None] == ids) | ((ids[:, None] < ids) & ((times[:, None] - times) ** 2 <= 0))

    return masked_by(keep), (*small(heads=1), ids, times)


@case
def nan_keys_behind_the_mask():
    q, k, v = small()
    k[:, :, 150:] = torch.nan
    return masked_by(lambda i, j, keep: keep), (q, k, v, padding([150], LONG))


@case
def finite_fill_on_empty_rows():
    return masked_by(lambda i, j: j <= i - 70, fill=-3e4), small()


@case
def finite_fill_on_an_empty_batch():
    return masked_by(lambda i, j, keep: keep, fill=-3e4), (*small(batch=2, heads=1), padding([70, 0], LONG))


@case
def lowest_float_added_to_empty_rows():
    def f(q, k, v, drop):
        return added(q, k, v, drop.to(q.dtype) * torch.finfo(q.dtype).min)

    return f, (*small(batch=2, heads=1), left_padded(1.0).bool())


@case
def added_fill_as_data():
    return lambda q, k, v, bias: added(q, k, v, bias.detach()), (
        *small(batch=2, heads=1),
        left_padded(-INF).nan_to_num(0, 0, -6e4),
    )


@case
def added_fill_that_scores_overcome():
    q, k, v = small(heads=1)
    q[..., 0], k[..., 0], k[:, :, 190:192, 0] = 200.0, 0.0, 240.0  # scores of 12,000 behind a fill of -10,000

    def f(q, k, v):
        i, j = grid(q, k)
        return added(q, k, v, ((j > i) * -1e4).to(q.dtype))

    return f, (q, k, v)


@case
def bias_on_top_of_the_lowest_float():
    def f(q, k, v, bias, keep):
        i, j = grid(q, k)
        lowest = torch.finfo(torch.float16 if q.dtype == torch.float16 else torch.bfloat16).min
        s = torch.where(j <= i, scores(q, k).to(bias.dtype), lowest)
        return (s + bias.detach().permute(2, 0, 1) + torch.where(keep, 0.0, lowest).to(s.dtype)).softmax(-1) @ v

    return f, (*small(), torch.randn(LONG, LONG, 2), padding([150], LONG))


@case
def clamped_to_the_lowest_float():
    def f(q, k, v, keep):
        s = scores(q, k).masked_fill(~keep, -INF).clamp(min=torch.finfo(q.dtype).min)
        return s.softmax(-1) @ v

    return f, (*small(batch=2, heads=1), padding([70, 0], LONG))


@case
def very_negative_logits():
    q, k, v = small(192)
    q, k = q * 0.1, k * 0.1
    q[..., 0], k[..., 0] = 1.0, -480.0
    return masked_by(lambda i, j: j <= i), (q, k, v)


@case
def cap():
    def f(q, k, v):
        i, j = grid(q, k)
        return (torch.tanh(scores(q, k) / 2) * 2).masked_fill(j > i, -INF).softmax(-1) @ v

    return f, small()


@case
def learned_slopes():
    def f(q, k, v, slopes):
        i, j = grid(q, k)
        return (scores(q, k) + slopes[:, None, None] * (j - i)).masked_fill(j > i, -INF).softmax(-1) @ v

    return f, (*small(), torch.tensor([0.25, 0.03125]))


@case
def learned_bias():
    return added, (*small(70, batch=2), torch.randn(1, 2, 70, 70))


@case
def learned_bias_that_starts_at_zero():
    return added, (*small(), torch.zeros(LONG, LONG))


@case
def learned_row_and_column_terms():
    def f(q, k, v, rows, columns):
        return (scores(q, k) * rows + columns).softmax(-1) @ v

    return f, (*small(70), torch.randn(70, 1), torch.randn(2, 1, 70))


@case
def learned_table_by_distance():
    def f(q, k, v, table):
        i, j = grid(q, k)
        return added(q, k, v, table[:, i - j + 69])

    return f, (*small(70), torch.randn(2, 139))


@case
def learned_temperature():
    return lambda q, k, v, t: (q @ k.mT / t).softmax(-1) @ v, (*small(70), torch.tensor(3.0))


@case
def gate_after_the_softmax():
    return lambda q, k, v, gate: (scores(q, k).softmax(-1).tril() * gate) @ v, (*small(70), torch.randn(2, 1, 70))


@case
def sinks():
    def f(q, k, v, sink):
        i, j = grid(q, k)
        s = scores(q, k).masked_fill(j >= i, -INF)
        return torch.cat([s, sink.view(1, -1, 1, 1).expand(1, -1, 70, 1)], -1).softmax(-1)[..., :-1] @ v

    return f, (*small(70), torch.randn(2))


@case
def silu_without_softmax():
    def f(q, k, v):
        i, j = grid(q, k)
        return (torch.nn.functional.silu(scores(q, k)) / 8 * (j <= i)) @ v

    return f, small()


@case
def grouped_heads():
    def f(q, k, v, keep):
        return masked_by(lambda i, j: keep)(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))

    return f, (*small(40, LONG, heads=4, kv_heads=2), padding([70, 200, 130, 1], LONG).transpose(0, 1))


@case
def one_query():
    return masked_by(lambda i, j, keep: keep), (*small(1, LONG, batch=2), padding([LONG, 70], LONG))


@case
def heads_last_slices_of_one_tensor():
    def f(x):
        q, k, v = x.permute(2, 0, 3, 1, 4).unbind()
        return masked_by(lambda i, j: j <= i)(q, k, v).transpose(1, 2).reshape(2, 70, -1)

    return f, (torch.randn(2, 70, 3, 2, 16),)


@case
def channels_first():
    return lambda q, k, v: v @ (k.mT @ q * 0.25).softmax(1), tuple(torch.randn(2, 16, 70) for _ in range(3))


def near(shape, reach, lead=0):
    """A box around each token of a grid, cut off at the borders."""

    def keep(i, j):
        inside, i, j = True, i - lead, j - lead
        for size, width in zip(shape[:0:-1], reach[:0:-1], strict=True):
            inside, i, j = inside & ((i % size - j % size).abs() <= width), i // size, j // size
        return inside & ((i - j).abs() <= reach[0])

    return keep


@case
def window_on_an_image():
    return masked_by(near((7, 46), (3, 1))), small(322, heads=1)


@case
def filled_window_on_an_image_with_a_class_token():
    return masked_by(lambda i, j: near((7, 48), (4, 1), lead=1)(i, j) | (j == 0), -3e4), small(337, heads=1)


@case
def learned_table_on_an_image():
    def f(q, k, v, table, keep):
        i, j = grid(q, k)
        dy, dx = (i // 40 - j // 40 + 2).clamp(0, 4), (i % 40 - j % 40 + 2).clamp(0, 4)
        s = (scores(q, k) + table[:, dy, dx]).masked_fill(~(near((8, 40), (4, 1))(i, j) & keep), -INF)
        return s.softmax(-1) @ v

    return f, (*small(320, heads=1), torch.randn(1, 5, 5), (torch.rand(320, 320) < 0.8).fill_diagonal_(True))


@case
def dilated_window():
    return masked_by(lambda i, j: (j <= i) & (i - j < 200) & ((i - j) % 4 == 0)), small(250, heads=1)


def head_sizes(dim, value_dim):
    def build():
        q, k, v = small(40, dim=dim, value_dim=value_dim, heads=1)
        return masked_by(lambda i, j: j <= i), (q * (16 / dim) ** 0.5, k, v)

    return build


CASES |= {f"head_sizes_{a}_{b}": head_sizes(a, b) for a, b in [(1, 1), (20, 7), (64, 64), (96, 128), (256, 256)]}


def build(name, dtype=torch.float32, device="cpu"):
    fn, args = CASES[name]()
    return fn, [x.to(device, dtype if x.is_floating_point() else x.dtype) for x in args]
