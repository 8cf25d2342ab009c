"""The native inference path of `nn.TransformerEncoderLayer` and `nn.MultiheadAttention`."""

import pytest
import torch

import attnrewrite
from tests.helpers import INF, compiled

BATCH, HEADS, LENGTH, WIDTH = 3, 4, 20, 32
AT = torch.arange(LENGTH)
FAR, PADDING = (AT[:, None] - AT).abs() > 3, torch.tensor([[20], [18], [17]]) <= AT
MASKS = {
    "none": {},
    "pairs": {"src_mask": FAR},
    "padding": {"src_key_padding_mask": PADDING},
    "both": {"src_mask": FAR, "src_key_padding_mask": PADDING},
    "for each head": {"src_mask": torch.arange(BATCH * HEADS * LENGTH**2).view(-1, LENGTH, LENGTH) % 7 == 0},
    "infinite": {"src_mask": torch.zeros(LENGTH, LENGTH).masked_fill(FAR, -INF)},
    "finite, which masks all the same": {"src_mask": FAR * 0.5},
    "floats that cancel": {"src_mask": FAR * 0.5, "src_key_padding_mask": PADDING * -0.5},
    "rows without a key": {"src_mask": FAR, "src_key_padding_mask": torch.tensor([[20], [9], [0]]) <= AT},
}
TRACES_DYNAMIC_SHAPES = torch.__version__ >= "2.13"  # Dynamo breaks the graph at the native operator in 2.11
pytestmark = pytest.mark.filterwarnings("ignore:Converting mask")


@pytest.fixture(autouse=True)
def in_inference():
    with torch.no_grad():
        yield


def layer(**options):
    made = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 48, batch_first=True, **options).eval()
    for weight in made.parameters():
        weight.add_(torch.randn_like(weight) / 8)
    return made


def sites_of(fn, *args, rewritten=None, **kwargs):
    with attnrewrite.record() as report:
        got = (compiled(fn) if rewritten is None else rewritten)(*args, **kwargs)
    wanted = fn(*args, **kwargs)
    finite = torch.utils._pytree.tree_map(lambda x, y: torch.where(y.isnan(), y, x), got, wanted)
    torch.testing.assert_close(finite, wanted, atol=2e-5, rtol=2e-5, equal_nan=True)
    return report.sites


@pytest.mark.parametrize("masks", MASKS)
def test_masks(masks):
    (site,) = sites_of(layer(), torch.randn(BATCH, LENGTH, WIDTH), **MASKS[masks])
    assert site.rewritten and "native layer" in site.reason
    builds_a_full_bias = site.kernel == "sdpa" and "remains in memory" in site.reason
    assert bool(site.bytes_avoided) != builds_a_full_bias
    assert "remains in memory" not in site.reason or masks in ("for each head", "floats that cancel")


@pytest.mark.parametrize("options", [{"norm_first": True}, {"activation": "gelu", "layer_norm_eps": 0.1}])
def test_options_and_dynamic_shapes(options):
    model = layer(**options)
    rewritten = compiled(model, dynamic=TRACES_DYNAMIC_SHAPES, compiler="aot_eager")
    inputs = [torch.randn(n, batch, WIDTH).transpose(0, 1) for batch, n in ((3, 20), (5, 37))]
    sites = {site for x in inputs for site in sites_of(model, x, rewritten=rewritten)}
    assert [site.rewritten for site in sites] == [True] * (1 if TRACES_DYNAMIC_SHAPES else 2)


def test_a_stack_of_layers_with_a_mask():
    """It asks whether the mask is causal, which breaks the graph. Other backends keep that break."""
    model, x = torch.nn.TransformerEncoder(layer(), 2).eval(), torch.randn(BATCH, LENGTH, WIDTH)
    for mask in (FAR, AT[:, None] < AT):
        torch._dynamo.reset()
        assert [site.rewritten for site in sites_of(model, x, mask)] == [True, True]
    graphs = []
    torch._dynamo.reset()
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(x, FAR)
    assert not graphs


def test_rows_without_a_key_are_nan_for_code_that_looks():
    model = layer()
    fn = lambda x: model(x, **MASKS["rows without a key"]).nan_to_num(7.0)  # noqa: E731
    assert sites_of(fn, torch.randn(BATCH, LENGTH, WIDTH))[0].rewritten


@pytest.mark.parametrize(("mask", "kind"), [(None, None), (FAR, 0), (PADDING, 1)])
@pytest.mark.parametrize("need_weights", [False, True])
def test_the_attention_alone(mask, kind, need_weights):
    weights = list(layer().self_attn.parameters())

    def fn(q, k, v):
        return torch._native_multi_head_attention(q, k, v, WIDTH, HEADS, *weights, mask, need_weights, True, kind)[0]

    assert sites_of(fn, *torch.randn(3, BATCH, LENGTH, WIDTH))[0].rewritten


@pytest.mark.parametrize("average", [False, True])
def test_weights_that_are_returned(average):
    weights = list(layer().self_attn.parameters())

    def fn(x):
        return torch._native_multi_head_attention(x, x, x, WIDTH, HEADS, *weights, FAR, True, average, 0)

    assert len(sites_of(fn, torch.randn(BATCH, LENGTH, WIDTH))) == 1


def test_a_layer_that_is_not_fused_keeps_its_operator():
    graphs, model = [], layer().double()
    rewritten = compiled(model, compiler=lambda graph, _: graphs.append(graph) or graph)
    (site,) = sites_of(model, torch.randn(BATCH, LENGTH, WIDTH).double(), rewritten=rewritten)
    assert not site.rewritten and "_transformer_encoder_layer_fwd" in graphs[0].code and "softmax" not in graphs[0].code


def test_autocast_is_left_alone():
    with torch.autocast("cpu"):
        assert not sites_of(layer(), torch.randn(BATCH, LENGTH, WIDTH))


def test_a_stored_program():
    attention, x = layer().self_attn.requires_grad_(False), torch.randn(BATCH, LENGTH, WIDTH)

    class Native(torch.nn.Module):
        def forward(self, x, *weights):
            return torch._native_multi_head_attention(x, x, x, WIDTH, HEADS, *weights, None, False)[0]

    args = x, *(weight.data for weight in attention.parameters())
    with attnrewrite.record() as report:
        program = attnrewrite.rewrite(torch.export.export(Native(), args), options={"force": True, "strict": True})
    torch.testing.assert_close(program.module()(*args), Native()(*args))
    assert report.sites[0].rewritten
