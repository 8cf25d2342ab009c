"""Two-layer models with random weights, whose attention is plain code ("eager") or an SDPA call ("sdpa").

`shrink` divides lengths, batches and the number of heads, for a quick run on a CPU.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

Example = tuple[nn.Module, dict[str, Tensor]]
LAYERS, VOCABULARY = 2, 1024


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(VOCABULARY, (batch, length))


def text_options(path: str) -> dict[str, Any]:
    special = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    return {"attn_implementation": path, "vocab_size": VOCABULARY, "use_cache": False, **special}


def decoder_options(path: str, shrink: int, group: int) -> dict[str, Any]:
    heads = max(group, 16 // shrink)
    return text_options(path) | {
        "num_hidden_layers": LAYERS,
        "hidden_size": 128 * heads,
        "intermediate_size": 352 * heads,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // group,
        "head_dim": 128,
    }


def gpt2(path: str, shrink: int) -> Example:
    heads, length = max(2, 12 // shrink), 2048 // shrink
    sizes = {"n_layer": LAYERS, "n_head": heads, "n_embd": 64 * heads, "n_positions": length}
    config = transformers.GPT2Config(**sizes, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, **text_options(path))
    return transformers.GPT2Model(config), {"input_ids": tokens(4, length)}


def llama(path: str, shrink: int) -> Example:
    length = 2048 // shrink
    real = torch.arange(length) < torch.tensor([[8], [7], [5], [4]]) * length // 8
    config = transformers.LlamaConfig(**decoder_options(path, shrink, group=4))
    return transformers.LlamaModel(config), {"input_ids": tokens(4, length), "attention_mask": real.long()}


def gemma2(path: str, shrink: int) -> Example:
    """SDPA has no soft cap. Some releases of transformers drop it silently, and others refuse."""
    config = transformers.Gemma2Config(
        **decoder_options("eager", shrink, group=2),
        query_pre_attn_scalar=128,
        sliding_window=1024 // shrink,
        attn_logit_softcapping=50.0 if path == "eager" else None,
    )
    model = transformers.Gemma2Model(config)
    model.config._attn_implementation = path  # only now, as the refusal is in the constructor
    return model, {"input_ids": tokens(2, 4096 // shrink)}


def t5(path: str, shrink: int) -> Example:
    heads, length = max(2, 12 // shrink), 2048 // shrink
    sizes = {"num_layers": LAYERS, "num_heads": heads, "d_model": 64 * heads, "d_ff": 256 * heads}
    model = transformers.T5Model(transformers.T5Config(**sizes, dropout_rate=0.0, **text_options(path)))
    if path == "sdpa":  # some releases leave the bias with its heads innermost, which no fused kernel of SDPA takes
        for stack in (model.encoder, model.decoder):
            table = stack.block[0].layer[0].SelfAttention.relative_attention_bias
            table.register_forward_hook(lambda _, __, bias: bias.movedim(2, 0).contiguous().movedim(0, 2))
    return model, {"input_ids": tokens(4, length), "decoder_input_ids": tokens(4, length // 2)}


def swin(path: str, shrink: int) -> Example:
    """The first stage of Swin-B: one layer with plain windows, and one with shifted ones."""
    side = max(56, 224 // shrink)
    sizes = {"image_size": side, "embed_dim": 128, "depths": [LAYERS], "num_heads": [4]}
    config = transformers.SwinConfig(**sizes, drop_path_rate=0.0, attn_implementation=path)
    model = transformers.SwinModel(config, add_pooling_layer=False)
    for name, weight in model.named_parameters():
        if name.endswith("bias_table"):  # they start as zeros, which would hide a lost bias
            nn.init.normal_(weight)
    return model, {"pixel_values": torch.randn(max(2, 64 // shrink), 3, side, side)}


class VideoLayer(nn.Module):
    def __init__(self, path: str, heads: int) -> None:
        super().__init__()
        width, self.path = 64 * heads, path
        self.qkv, self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, keep: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        if self.path == "sdpa":
            mixed = F.scaled_dot_product_attention(q, k, v, keep)
        else:
            mixed = (q @ k.mT / 8).masked_fill(~keep, -math.inf).softmax(-1) @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class VideoTransformer(nn.Module):
    """Each patch sees its own frame and all earlier ones."""

    def __init__(self, path: str, heads: int) -> None:
        super().__init__()
        self.embed = nn.Linear(64, 64 * heads)
        self.layers = nn.ModuleList(VideoLayer(path, heads) for _ in range(LAYERS))

    def forward(self, patches: Tensor) -> tuple[Tensor]:
        x = self.embed(patches).flatten(1, 2)
        frame = torch.arange(x.size(1), device=x.device) // patches.size(2)
        for layer in self.layers:
            x = layer(x, frame <= frame[:, None])
        return (x,)


def video(path: str, shrink: int) -> Example:
    return VideoTransformer(path, max(2, 16 // shrink)), {"patches": torch.randn(2, 16, 256 // shrink, 64)}


MODELS = {x.__name__: x for x in (t5, gemma2, llama, swin, gpt2, video)}  # the slowest to compile come first
SDPA_DIFFERS = {"gemma2": "SDPA drops the soft cap"}
