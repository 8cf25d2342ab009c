"""Importing this lets models of transformers take `attn_implementation="attnrewrite"`, which needs no compiler."""

import transformers

if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 8):
    raise ImportError(
        f'attn_implementation="attnrewrite" needs transformers 5.8 or later, not {transformers.__version__}'
    )

from .attention import attention
from .masks import make_mask

transformers.AttentionInterface.register("attnrewrite", attention)
transformers.AttentionMaskInterface.register("attnrewrite", make_mask)  # without it, a model would pass no mask at all
