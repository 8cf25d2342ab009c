"""`attn_implementation="attnrewrite"` against `"eager"`, on small models with random weights."""

import copy
import importlib.util
import logging
import pickle

import pytest
import torch
from torch import nn

import attnrewrite
from attnrewrite.compat.deferred import Deferred
from attnrewrite.spec.masks import matrix_loads

transformers = pytest.importorskip("transformers")
ours = importlib.import_module("attnrewrite.integrations.transformers")
masking = transformers.masking_utils

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "pad_token_id": 0,
    "initializer_range": 0.2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
MODELS = {  # what each differs in, and how many calls reach a kernel
    "llama": (GROUPED, 2),
    "mistral": (GROUPED | {"sliding_window": 5}, 2),
    "gemma2": (GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8}, 2),
    "gpt_oss": (GROUPED | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1}, 2),  # sinks
    "llama4_text": (GROUPED | {"attention_chunk_size": 4, "num_local_experts": 2, "intermediate_size_mlp": 32}, 2),
    "gpt2": ({}, 2),
    "bert": ({}, 2),
    "modernbert": ({"local_attention": 6}, 2),
    "t5": ({"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2}, 6),  # a learned bias
    "bloom": ({}, 0),  # adds the mask in attention code of its own
}
LENGTH = 13


def pair(name="llama", auto=transformers.AutoModel, **settings):
    config = transformers.AutoConfig.for_model(name, **SMALL | MODELS[name][0] | settings)
    eager, fused = (auto.from_config(copy.deepcopy(config), attn_implementation=x) for x in ("eager", "attnrewrite"))
    fused.load_state_dict(eager.state_dict())
    return eager.eval(), fused.eval()


def padded():
    """Rows with padding on the left, on the right, and none."""
    mask = torch.ones(3, LENGTH, dtype=torch.int64)
    mask[0, :4] = mask[1, -3:] = 0
    return {"input_ids": torch.randint(3, 64, (3, LENGTH)), "attention_mask": mask}


def results(model, inputs):
    out = model(**inputs)[0]
    (out * torch.linspace(-1, 2, out.numel()).view(out.shape).sin()).sum().backward()
    return out.detach().double(), torch.cat(
        [x.grad.flatten() for x in model.parameters() if x.grad is not None]
    ).double()


def error(got, want):
    return ((got - want).norm() / want.norm()).item()


def assert_agree(models, inputs):
    want, got = (results(model, inputs) for model in models)
    assert error(got[0], want[0]) < 1e-5 and error(got[1], want[1]) < 1e-5


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_match_even_in_padding(name, kernel_calls):
    decoder = {"decoder_input_ids": torch.randint(3, 64, (3, 7))} if name == "t5" else {}
    assert_agree(pair(name), padded() | decoder)
    assert len(kernel_calls) == MODELS[name][1]


@pytest.mark.skipif(not importlib.util.find_spec("triton") or torch.cuda.is_available(), reason="for the interpreter")
def test_the_gpus_kernel_takes_padding_and_sinks(monkeypatch, kernel_calls):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton")
    inputs = {name: x[:1] for name, x in padded().items()}
    assert_agree(pair("gpt_oss", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1), inputs)
    assert len(kernel_calls) == 1


def test_sinks_count_after_calls_without_them():
    for name, length in [("mistral", 6), ("mistral", 7), ("mistral", 8), ("llama", 6), ("llama", 7), ("llama", 8)]:
        pair(name)[1](torch.ones(1, length, dtype=torch.int64))[0].sum().backward()
    assert_agree(pair("gpt_oss"), {"input_ids": padded()["input_ids"]})


@pytest.mark.parametrize(("name", "kernel"), [("llama", "cpp"), ("mistral", "tiled"), ("llama4_text", "tiled")])
def test_no_mask_is_stored(name, kernel, monkeypatch, kernel_calls):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", kernel)
    monkeypatch.setattr("attnrewrite.compat.deferred.Recipe.elements", None)
    models, ids = pair(name), padded()["input_ids"]
    positions = torch.cat([torch.arange(n) for n in (7, 1, 5)])[None]
    for inputs in ({"input_ids": ids}, padded(), {"input_ids": ids, "position_ids": positions, "use_cache": False}):
        assert_agree(models, inputs)
    assert len(kernel_calls) == 6 and not any(matrix_loads(*spec.formulas) for spec in kernel_calls)


@pytest.mark.parametrize(("name", "cache"), [("gemma2", "dynamic"), ("gemma2", "static"), ("gpt_oss", "dynamic")])
def test_generating_with_a_cache_that_is_filled_in_chunks(name, cache, kernel_calls, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "tiled")  # which needs no build
    inputs = {key: x[::2] for key, x in padded().items()}
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "cache_implementation": cache, "prefill_chunk_size": 7}
    want, got = (
        model.generate(**inputs, **settings, output_logits=True, return_dict_in_generate=True)
        for model in pair(name, transformers.AutoModelForCausalLM)
    )
    assert error(torch.stack(got.logits), torch.stack(want.logits)) < 1e-5 and len(kernel_calls) == 2 * 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints(reentrant, kernel_calls):
    models = pair("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    for model in models:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_agree(models, padded() | {"use_cache": False})
    assert len(kernel_calls) == 4


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_exact_as_in_eager(autocast, kernel_calls):
    models, inputs = pair("gemma2"), padded()
    truth = results(copy.deepcopy(models[0]), inputs)
    with torch.autocast("cpu", enabled=autocast):
        want, got = (results(model if autocast else model.bfloat16(), inputs) for model in models)
    assert all(error(a, exact) < 2 * error(b, exact) for a, b, exact in zip(got, want, truth, strict=True))
    assert len(kernel_calls) == 2


def test_dropout_applies_only_in_training(kernel_calls):
    models, inputs = pair(attention_dropout=0.25), padded()
    assert_agree(models, inputs)
    outputs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(models[1].train()(**inputs)[0])
    assert outputs[0].equal(outputs[1]) and not outputs[0].equal(outputs[2])
    assert [spec.dropout for spec in kernel_calls] == [0] * 2 + [0.25] * 6


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "bert"])
def test_attention_weights_are_returned_on_request(name):
    inputs = padded()
    want, got = (model(**inputs, output_attentions=True).attentions for model in pair(name))
    assert len(got) == 2 and all(map(torch.equal, got, want))


@pytest.mark.parametrize("way", ["kernel", "weights", "eager", "attnrewrite"])
def test_a_layer_that_upcasts_its_scores_does_not_overflow(way, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "tiled")
    models, inputs = pair("gpt2", num_hidden_layers=1, reorder_and_upcast_attn=True), padded()
    inputs |= {"output_attentions": way == "weights", "use_cache": False}
    with torch.no_grad():
        for model in models:
            model.h[0].attn.c_attn.weight[:, :64] *= 80  # products overflow float16, but not once they are scaled
            model.half()
        if way in ("eager", "attnrewrite"):
            models[1].compile(backend=way, fullgraph=True, options={"compiler": "eager"} if way != "eager" else None)
        want, got = (model(**inputs)[0].float() for model in models)
        models[0].h[0].attn.reorder_and_upcast_attn = False
        assert models[0](**inputs)[0].isnan().any()
    assert error(got, want) < 2e-3


def test_a_callers_own_mask(kernel_calls):
    (eager, fused), ids = pair(), padded()["input_ids"]
    keeps = (torch.rand(3, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH, dtype=torch.bool)
    added = torch.zeros(keeps.shape).masked_fill(~keeps, -torch.inf)
    for mask in (keeps, added):
        assert error(fused(ids, mask)[0], eager(ids, added)[0]) < 1e-5
    assert len(kernel_calls) == 4


def test_float64_runs_the_eager_code_and_says_so(caplog):
    with caplog.at_level(logging.INFO, "attnrewrite"):
        assert_agree([model.double() for model in pair("bert")], padded())
    assert "BertSelfAttention runs its eager attention, as no kernel takes" in caplog.text


def test_the_report_lists_the_layers():
    _, model = pair("bert")
    with attnrewrite.record() as report:
        model(**padded())
    (call,) = report.fused
    assert call.call == 'attn_implementation="attnrewrite"' and "modeling_bert.py" in call.source and call.kernel
    with attnrewrite.record() as report:
        model.double()(**padded())
    assert [x.cause for x in report.unseen] == ["eager layer"] and not report.fused


def odd_eager_attention_forward(module, query, key, value, attention_mask, scaling, **kwargs):
    weights = (query @ key.mT * scaling * module.temperature).softmax(-1)
    return (weights @ value).transpose(1, 2), weights


class Odd(nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature

    def forward(self, x, name):
        function = transformers.AttentionInterface().get(name, odd_eager_attention_forward)
        return function(self, x, x, x, None, scaling=0.3)[0]


@pytest.mark.parametrize(("temperature", "fused"), [(1.0, 1), (1.05, 0), (nn.Parameter(torch.ones(())), 0)])
def test_a_layer_with_arithmetic_of_its_own_keeps_it(temperature, fused, kernel_calls):
    layer, x = Odd(temperature), torch.randn(2, 2, 9, 8)
    state = torch.get_rng_state()
    assert error(layer(x, "attnrewrite"), layer(x, "eager")) < 1e-5 and len(kernel_calls) == fused
    assert state.equal(torch.get_rng_state())


def test_selected_blocks_are_refused():
    x = torch.randn(1, 2, 8, 8)
    with pytest.raises(ValueError, match="block_indices"):
        ours.attention(nn.Identity(), x, x, x, None, block_indices=torch.zeros(1, 2, 8, 1))


def masks(**given):
    given = {"batch_size": 2, "q_length": 5, "kv_length": 8, "q_offset": 3} | given
    return ours.make_mask(**given), masking.eager_mask(**given)


def test_the_mask_acts_as_eagers_tensor():
    got, want = masks(attention_mask=torch.rand(2, 7) < 0.7, dtype=torch.float16)
    assert isinstance(got, Deferred) and got.dtype == want.dtype and repr(got) == repr(want)
    assert got.tolist() == want.tolist() == got.numpy().tolist() and got[:, :, 2:].equal(want[:, :, 2:])
    assert copy.deepcopy(got).equal(want) and pickle.loads(pickle.dumps(got)).equal(want)


def test_a_mask_without_a_formula_is_stored():
    got, want = masks(mask_function=lambda b, h, i, j: (i - j).float().sin() > 0)
    assert type(got) is torch.Tensor and got.equal(want)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", [lambda x: x.mul_(0), lambda x: x[:, :, 1].zero_(), lambda x: x.detach().zero_()])
def test_an_edited_mask_counts(edit, mode):
    with mode():
        (got, want), q, k = masks(), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 8, 8)
        edit(got), edit(want)
        out = ours.attention(nn.Identity(), q, k, k, got)[0].transpose(1, 2)
        assert error(out, nn.functional.scaled_dot_product_attention(q, k, k, want)) < 1e-5


def test_under_our_backend_it_is_plain_code_in_one_graph():
    (eager, fused), inputs = pair("gemma2"), padded() | {"use_cache": False}
    fused.compile(backend="attnrewrite", fullgraph=True, options={"compiler": "eager", "kernel": "tiled"})
    with attnrewrite.record() as report:
        assert_agree((eager, fused), inputs)
    assert [site.rewritten for site in report.sites] == [True] * 2


def test_a_layer_alone_says_why_it_is_no_full_graph():
    eager, fused = pair(num_hidden_layers=1)
    fused.layers[0].compile(backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="Leave out fullgraph=True") as raised:
        fused(**padded(), use_cache=False)
    assert "compiler.disable" not in str(raised.value)
    eager.layers[0].compile(backend="attnrewrite", fullgraph=True, options={"compiler": "eager", "kernel": "tiled"})
    with attnrewrite.record() as report:
        eager(**padded(), use_cache=False)
    assert [site.rewritten for site in report.sites] == [True]


def test_layers_that_are_compiled_one_by_one(kernel_calls):
    eager, fused = pair(num_hidden_layers=1)
    fused.layers[0].compile(backend="aot_eager")
    assert_agree((eager, fused), padded() | {"use_cache": False})
    assert len(kernel_calls) == 1
