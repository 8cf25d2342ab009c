"""Attention without a normaliser, in time linear in the length."""

from .provider import SCAN

__all__ = ["SCAN"]
