"""Further products in the scores, which a kernel computes unless they must be stored."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import attnrewrite
from attnrewrite.kernels import tiled
from tests.helpers import INF, check_fused, compiled, grid, padding, probe
from tests.patterns.products import CASES, DIM, HEADS, attend, computed, shifted, shifted_by_cat, tokens

N = 24


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_products_are_computed(name, dynamic):
    build, count = CASES[name]
    fn, args = build(70)
    site = check_fused(fn, *args, kernel="tiled", dynamic=dynamic)
    assert computed(site) == count and "remains in memory" not in site.reason


def test_one_compilation_serves_other_lengths():
    fn, _ = CASES["conformer"][0](70)
    graphs = []
    rewritten = compiled(fn, kernel="tiled", dynamic=True, compiler=lambda module, _: graphs.append(module) or module)
    for n in (70, 33, 200):
        assert computed(check_fused(fn, *CASES["conformer"][0](n)[1], rewritten=rewritten)) == 1
    assert len(graphs) == 1


@pytest.mark.parametrize("name", ["grouped", "transformer_xl", "disentangled"])
def test_small_blocks_of_tiled(name, monkeypatch):
    monkeypatch.setitem(tiled.blocks.BLOCK_ELEMENTS, "cpu", 2**10)
    fn, args = CASES[name][0](150)
    assert computed(check_fused(fn, *args, kernel="tiled")) == CASES[name][1]


def edited_later(q, k, v, table):
    a = q * 2
    bias = shifted(a @ table.mT)
    a.add_(1)
    return attend(q, k, v, bias) + a


def edited_product(q, k, v, table):
    wide = q @ table.mT
    wide[..., 3] = 0
    return attend(q, k, v, shifted(wide))


def also_returned(q, k, v, table):
    wide = q @ table.mT
    return attend(q, k, v, shifted(wide)), wide


def also_compared(q, k, v, table):
    bias = shifted(q @ table.mT)
    return attend(q, k, v, bias.masked_fill(bias > 3, -INF))


def also_a_gate(q, k, v, table):
    bias = shifted(q @ table.mT)
    return ((q @ k.mT + bias).softmax(-1) * bias) @ v


def without_gradient(q, k, v, table):
    with torch.no_grad():
        bias = shifted(q @ table.mT)
    return attend(q, k, v, bias)


def by_index(index):
    return lambda q, k, v, table: attend(
        q, k, v, (q @ table.mT).gather(-1, index(*grid(q, k)).expand(*q.shape[:3], -1))
    )


def two_columns_of_padding(q, k, v, table):
    wide = F.pad(q @ table.mT, (2, 0))
    return attend(q, k, v, wide.flatten(2)[..., N : N + N * (2 * N - 1)].unflatten(2, (N, -1))[..., :N])


def wraps_under_the_mask(q, k, v, table):
    i, j = grid(q, k)
    return (q @ k.mT + shifted_by_cat(q @ table[:, :N].mT)).masked_fill(j > i + 1, -INF).softmax(-1) @ v


LOOK_ALIKES = {
    **{x.__name__: x for x in (edited_later, edited_product, also_returned, also_compared, also_a_gate)},
    **{x.__name__: x for x in (without_gradient, two_columns_of_padding, wraps_under_the_mask)},
    "wraps_without_a_mask": lambda q, k, v, table: attend(q, k, v, shifted_by_cat(q @ table[:, :N].mT)),
    "by_the_sum": by_index(lambda i, j: i + j),
    "by_rows_of_a_grid": by_index(lambda i, j: j // 4 - i // 4 + N),
    "detached": lambda q, k, v, table: attend(q, k, v, shifted(q @ table.mT).detach()),
    "in_float64": lambda q, k, v, table: attend(q, k, v, (q.double() @ table[:, :N].double().mT).to(q.dtype)),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_stay_stored(name):
    args = *tokens(N), torch.randn(HEADS, 2 * N - 1, DIM)
    site = check_fused(LOOK_ALIKES[name], *args, train=name != "edited_later", kernel="tiled")
    assert not computed(site) and "remains in memory" in site.reason


def test_a_cast_to_half_precision_is_kept():
    """Only the output is compared: eager also rounds the gradient in that cast, which no bias of ours does."""

    def fn(q, k, v, table):
        return attend(q, k, v, shifted(q @ table.mT).bfloat16().to(q.dtype))

    assert not computed(check_fused(fn, *tokens(N), torch.randn(HEADS, 2 * N - 1, DIM), train=False, kernel="tiled"))


def test_random_shifts_are_taken_only_if_they_hold():
    """Rows are padded, read with another length and cut, with numbers that are right or off by a little."""

    def program(left, right, start, length, band, of_keys):
        def fn(q, k, v, table):
            i, j = grid(q, k)
            flat = F.pad(F.pad((k if of_keys else q) @ table.T, (left, right)).flatten(2), (0, 5 * N))
            bias = flat[..., start : start + N * length].unflatten(2, (N, length))[..., :N]
            return (q @ k.mT + (bias.mT if of_keys else bias)).masked_fill(j - i > band, -INF).softmax(-1) @ v

        return fn

    draw, taken = random.Random(0).choice, []
    for _ in range(40):
        torch._dynamo.reset()
        left, right, width = draw([0, 1, 2]), draw([0, 1]), draw([N + 1, 2 * N - 2, 2 * N - 1, 2 * N + 1])
        start, length = left + N - 1 + draw([-1, 0, 0, 1]), left + width + right - draw([1, 1, 1, 2, 0])
        fn = program(left, right, start, max(length, N), draw([0, 1, 2, N]), draw([False, True]))
        taken.append(computed(check_fused(fn, *tokens(N), torch.randn(width, DIM), kernel="tiled")))
    assert 8 <= sum(taken) <= 32


def test_the_product_leaves_the_graph():
    fn, args = CASES["conformer"][0](N)
    graphs = []
    check_fused(fn, *args, kernel="tiled", compiler=lambda module, _: graphs.append(module.code) or module)
    assert not any(name in graphs[0] for name in ("matmul", "bmm", "pad(", "pad."))


def test_a_cache_is_not_copied():
    fn, args = CASES["latent"][0](N)
    with mock.patch.object(tiled.passes, "forward", wraps=tiled.forward) as forward:
        compiled(fn, kernel="tiled")(*args)
    operands = forward.call_args.args[0].operands
    assert operands.k.data_ptr() == operands.v.data_ptr() == args[2].data_ptr()
    assert [x.data_ptr() for x in operands.tensors] == [args[1].data_ptr(), args[3].data_ptr()]


@pytest.mark.parametrize("name", ["grouped", "shaw", "conformer"])
def test_autocast(name):
    fn, args = CASES[name][0](N)

    def narrowed(*args):
        with torch.autocast("cpu", torch.bfloat16, enabled=args[0].dtype == torch.float32):
            return fn(*args)

    assert computed(check_fused(narrowed, *args, kernel="tiled")) == 1


def test_an_input_may_change_between_the_passes():
    fn, args = CASES["conformer"][0](N)
    grads = []
    for run in (fn, compiled(fn, kernel="tiled")):
        q, k, v, table, *rest = (x.clone().requires_grad_(x.is_floating_point()) for x in args)
        out = run(q, k, v, handed := table * 1, *rest)
        if run is not fn:
            handed.detach().zero_()
        grads.append(torch.autograd.grad(out.square().sum(), (q, table)))
    torch.testing.assert_close(*grads, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"kernel": "sdpa"}])
def test_other_kernels_load_the_stored_product(options):
    args = CASES["conformer"][0](N)[1]
    site = check_fused(lambda q, k, v, table: attend(q, k, v, shifted(q @ table.mT)), *args[:4], train=False, **options)
    assert site.kernel != "tiled" and not computed(site) and "remains in memory" in site.reason


def test_a_stored_program_keeps_the_product():
    class Model(torch.nn.Module):
        forward = staticmethod(fn := CASES["shaw"][0](N)[0])

    args = tuple(CASES["shaw"][0](N)[1])
    with attnrewrite.record() as report:
        program = attnrewrite.rewrite(torch.export.export(Model(), args), options={"kernel": "tiled"})
    assert [(site.rewritten, computed(site)) for site in report.sites] == [(True, 0)]
    torch.testing.assert_close(program.module()(*args), Model.fn(*args), atol=1e-4, rtol=1e-4)


SMALL = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 32}
SPEECH = {"feature_projection_input_dim": 8, "conv_depthwise_kernel_size": 3}
RELATIVE = {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"], "vocab_size": 50}
WAVES = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embedding_groups": 2}
MODELS = {
    "deberta": ("deberta-v2", RELATIVE | {"share_att_key": True}, "eager", 2),
    "relative": ("wav2vec2-bert", SPEECH | {"position_embeddings_type": "relative"}, "eager", 1),
    "relative_in_sdpa": ("wav2vec2-bert", SPEECH | {"position_embeddings_type": "relative"}, None, 1),
    "relative_key": ("wav2vec2-bert", SPEECH | {"position_embeddings_type": "relative_key"}, None, 1),
    "conformer": ("wav2vec2-conformer", WAVES | {"position_embeddings_type": "relative"}, None, 1),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_of_transformers(name):
    transformers = pytest.importorskip("transformers")
    kind, settings, implementation, count = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **SMALL, **settings, initializer_range=0.2)
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()
    inputs = {"deberta-v2": torch.randint(50, (2, 40)), "wav2vec2-bert": torch.randn(2, 40, 8)}
    x = inputs.get(kind, torch.randn(2, 40))
    mask = padding([40, 30], 40)[:, 0, 0].long()

    def step(run):
        out = run(x, attention_mask=mask).last_hidden_state
        return out, *torch.autograd.grad(out, list(model.parameters()), probe(out), materialize_grads=True)

    with attnrewrite.record() as report:
        got = step(compiled(model, kernel="tiled"))
    assert list(map(computed, report.sites)) == [count] * 2, [site.reason for site in report.sites]
    torch.testing.assert_close(got, step(model), atol=2e-4, rtol=1e-3)
