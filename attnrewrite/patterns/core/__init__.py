"""Proves that a chain of operators is one attention."""
