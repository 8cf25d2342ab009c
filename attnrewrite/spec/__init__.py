"""The vocabulary that patterns and kernels share. It imports nothing else of the package."""

from .attention import DTYPES, AttentionSpec, Hints, Operands, Original, parse

__all__ = ["DTYPES", "AttentionSpec", "Hints", "Operands", "Original", "parse"]
