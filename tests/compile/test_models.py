"""Real architectures with their own plain attention code."""

import copy

import pytest
import torch

import attnrewrite
from tests.helpers import assert_within_contract, compiled

transformers = pytest.importorskip("transformers")
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 64}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
MODELS = {
    "gpt2": {},
    "bert": {"intermediate_size": 48},
    "llama": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 6},
    "bloom": {},
    "t5": {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2},
}


def create(name, auto=transformers.AutoModel, **sizes):
    config = transformers.AutoConfig.for_model(name, pad_token_id=0, **sizes)
    return auto.from_config(config, attn_implementation="eager").eval()


def batch(length, device="cpu"):
    mask = torch.arange(length) >= torch.tensor([[0], [length // 3]])  # padded on the left
    return {"input_ids": torch.randint(3, 64, (2, length)).to(device), "attention_mask": mask.long().to(device)}


def step(model, inputs, train):
    with torch.set_grad_enabled(train):
        out = model(**inputs, use_cache=False).last_hidden_state
    if not train:
        return [out]
    probe = torch.arange(out.numel(), device=out.device).cos().view(out.shape).bfloat16().to(out.dtype)
    grads = torch.autograd.grad(out, list(model.parameters()), probe, materialize_grads=True)
    return [out.detach(), torch.cat([x.flatten() for x in grads])]


@pytest.mark.parametrize("name", MODELS)
def test_every_layer_is_rewritten_and_trains(name):
    model, inputs = create(name, **SMALL | MODELS[name]), batch(20)
    inputs |= {"decoder_input_ids": inputs["input_ids"][:, :9]} if name == "t5" else {}
    with attnrewrite.record() as report:
        got = step(compiled(model), inputs, train=True)
    assert [site.rewritten for site in report.sites] == [True] * (6 if name == "t5" else 2)
    assert_within_contract(got, eager := step(model, inputs, train=True), eager)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache):
    model, inputs = (
        create("llama", transformers.AutoModelForCausalLM, **SMALL | GROUPED, initializer_range=0.3),
        batch(9),
    )
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": cache, "eos_token_id": None}
    want = model.generate(**inputs, **options)
    model.forward = compiled(model.forward)
    with attnrewrite.record() as report:
        assert torch.equal(model.generate(**inputs, **options), want)
    assert 0 < len(report.sites) <= 2 * 3 and all(site.rewritten for site in report.sites)


@pytest.mark.gpu
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_full_size_models_run_on_our_kernel_in_bfloat16(name, train):
    llama = {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 4}
    sizes = llama | {"num_attention_heads": 16, "num_key_value_heads": 4} if name == "llama" else {}
    model, inputs = create(name, **sizes).to("cuda", torch.bfloat16), batch(1024, "cuda")
    with attnrewrite.record() as report:
        got = step(torch.compile(model, backend="attnrewrite"), inputs, train)
    assert [site.kernel for site in report.sites] == ["triton"] * model.config.num_hidden_layers
    assert_within_contract(got, step(model, inputs, train), step(copy.deepcopy(model).float(), inputs, train))
