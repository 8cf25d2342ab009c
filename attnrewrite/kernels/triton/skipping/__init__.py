"""Finds the tiles that a mask leaves empty or full."""
