"""Derivatives of any order, in forward and reverse mode, and under `torch.func`. `request.py` explains them."""
