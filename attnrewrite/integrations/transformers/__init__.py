"""Importing this lets models of transformers take `attn_implementation="attnrewrite"`, which needs no compiler."""

from transformers import AttentionInterface, AttentionMaskInterface

from .attention import attention
from .masks import make_mask

AttentionInterface.register("attnrewrite", attention)
AttentionMaskInterface.register("attnrewrite", make_mask)  # without it, a model would pass no mask at all
