"""Attention over a list of pairs."""

from .provider import Csr

__all__ = ["Csr"]
