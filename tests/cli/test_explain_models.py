"""The command `explain` on constructors, and on the models of other libraries."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from attnrewrite.cli.configuring import configured
from attnrewrite.cli.failure import Failure

HERE = "tests.cli.test_explain_models"


class Tagger(nn.Module):
    def __init__(self, width, name="tagger"):
        super().__init__()
        assert isinstance(name, str)
        self.embed = nn.Embedding(1, width)

    def forward(self, token_ids, mask):
        x = self.embed(token_ids)
        assert (x.dtype, mask.dtype, self.training) == (torch.bfloat16, torch.bool, False)
        return (x @ x.mT).masked_fill(~mask[:, None], -torch.inf).softmax(-1) @ x


def factory():
    return torch.relu, torch.ones(2)


def sites(run, *arguments):
    return json.loads(run("explain", *arguments, "--kernel", "tiled", "--json").stdout)["sites"]


def test_a_constructor(run):
    settings = "--arg", "width=8", "--arg", "name=my model", "--dtype", "bfloat16"
    (site,) = sites(run, f"{HERE}:Tagger", *settings, "--input", "2x24", "--input", "mask=2,24")
    assert site["kernel"] == "tiled"


def test_a_folder_of_transformers(run):
    transformers = pytest.importorskip("transformers")
    transformers.T5Config(d_model=16, d_kv=8, d_ff=16, num_heads=2, num_layers=4, vocab_size=32).save_pretrained("t5")
    settings = "--arg", "num_layers=1", "--arg", "num_decoder_layers=1", "--arg", "attn_implementation=eager"
    found = sites(run, "t5", *settings, "--input", "2x24", "--input", "attention_mask=2x24")
    assert [site["kernel"] for site in found] == ["tiled"] * 3


def test_the_text_model_takes_settings_and_our_attention(run):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 4, "num_hidden_layers": 3}
    transformers.Gemma3Config(text_config=sizes | {"vocab_size": 32}, vision_config=sizes).save_pretrained("gemma")
    settings = "num_hidden_layers=1", "vision_config.num_hidden_layers=1", "attn_implementation=attnrewrite"
    (site,) = sites(run, "gemma", *(f"--arg={x}" for x in settings), "--input", "1x24")
    assert site["module"].endswith("language_model.layers.0.self_attn") and site["kernel"] == "tiled"


WINDOWS = {"use_sliding_window": True, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2", WINDOWS),
        ("qwen2", WINDOWS | {"sliding_window": 64, "num_hidden_layers": 40}),
        ("gemma3_text", {"num_hidden_layers": 30}),
        ("llama", {"num_attention_heads": 8}),
        ("gpt2", {"num_hidden_layers": 1}),
    ],
)
def test_derived_fields_follow_the_settings(name, settings):
    kind = pytest.importorskip("transformers").CONFIG_MAPPING[name]
    assert configured(kind, json.loads(kind().to_json_string()), settings).to_dict() == kind(**settings).to_dict()


@pytest.mark.parametrize("name", ["zamba2", "colqwen2"])  # a fixed list of layers, and a text model two parts deep
def test_fewer_layers(name):
    kind = pytest.importorskip("transformers").CONFIG_MAPPING[name]
    text = configured(kind, json.loads(kind().to_json_string()), {"num_hidden_layers": 2}).get_text_config()
    assert text.num_hidden_layers == len(text.layer_types) == 2


def test_a_files_own_choices_stay():
    kind, pattern = pytest.importorskip("transformers").Qwen2Config, ["sliding_attention", "full_attention"] * 2
    stored = {"num_hidden_layers": 4, "layer_types": pattern, "sliding_window": 7}
    config = configured(kind, stored, {"num_hidden_layers": 3, "use_sliding_window": True})
    assert (config.layer_types, config.sliding_window) == (pattern[:3], 7)
    with pytest.raises(Failure, match="lists layer_types for 4 layers"):
        configured(kind, stored, {"num_hidden_layers": 5})
    with pytest.raises(Failure, match="turns sliding_window=9 into None"):
        configured(kind, stored, {"sliding_window": 9})


@pytest.mark.pretrained
def test_an_id_on_the_hub(run):
    transformers, name = pytest.importorskip("transformers"), "distilbert/distilgpt2"
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    (site,) = sites(run, name, "--arg", "n_layer=1", "--arg", "n_embd=24", "--arg", "attn_implementation=eager")
    assert (site["module"], site["mask"]) == ("h.0.attn", "causal")


def test_a_pipeline_of_diffusers(run):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "cross_attention_dim": 16, "caption_channels": 8}
    diffusers.PixArtTransformer2DModel(num_layers=1, sample_size=8, **sizes).save_config("pipe/transformer")
    Path("pipe/model_index.json").write_text('{"transformer": ["diffusers", "PixArtTransformer2DModel"]}')
    found = sites(run, "pipe", "--input", "2x4x8x8", "--input", "encoder_attention_mask=2x77")
    assert any(site["module"].endswith("transformer_blocks.0.attn2") for site in found)


def test_a_folder_of_timm(run):
    timm = pytest.importorskip("timm")
    timm.models.save_for_hf(timm.create_model("levit_128s"), "levit", safe_serialization=True)
    assert "tiled" in {site["kernel"] for site in sites(run, "levit", "--arg", "depth=(1,1,1)")}


def test_bad_flags(refused):
    tagger = f"{HERE}:Tagger", "--arg", "width=8"
    for text in ("2x", "0x3", "x=", "1a=2", "2x-3"):
        refused("explain", *tagger, "--input", text, because=f"--input {text} is not [NAME=]SHAPE")
    refused("explain", *tagger, "--input", "2x3:half", because="unknown dtype")
    refused("explain", *tagger, "--input", "mask=2", "--input", "mask=2", because="names mask twice")
    refused("explain", *tagger, "--arg", "width", because="not NAME=VALUE")
    refused("explain", *tagger, because="add their shapes")
    refused("explain", *tagger, "--input", "2x24", because="missing a required argument: 'mask'")
    refused("explain", f"{HERE}:Tagger", "--input", "2x24", because="'width'")
    refused("explain", f"{HERE}:factory", "--input", "2", because="makes its own inputs")
    refused("explain", "model.pt2", "--input", "2", because="leave out --input")
    refused("explain", "out/model.pt2", because="does not exist; check the path")


@pytest.mark.parametrize(
    ("config", "arguments", "because"),
    [
        (None, (), "has no config.json"),
        ("{", (), "is no JSON"),
        ("[]", (), "is no JSON object"),
        ("{}", (), "is no model of transformers, timm or diffusers"),
        ('{"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}', (), "no model of type homemade"),
        ('{"model_type": "gpt2"}', ("--arg", "layers=1"), "has no layers"),
    ],
)
def test_bad_folders(refused, config, arguments, because):
    pytest.importorskip("transformers")
    Path("model").mkdir()
    if config:
        Path("model/config.json").write_text(config)
    refused("explain", "model", *arguments, because=because)
