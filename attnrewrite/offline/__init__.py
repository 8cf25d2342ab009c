"""Rewrites an exported program or an FX graph, ahead of any call."""

from .programs import rewrite

__all__ = ["rewrite"]
