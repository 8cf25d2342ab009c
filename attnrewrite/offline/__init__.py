"""Rewrites an exported program or an FX graph, ahead of any call.

This file imports nothing, so that the command line can use `archive/container.py` before it loads torch.
"""
