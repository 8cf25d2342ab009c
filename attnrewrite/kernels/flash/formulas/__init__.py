"""FlashAttention 4 with our formulas as its `score_mod` and `mask_mod`, and our tile maps as its block sparsity."""
