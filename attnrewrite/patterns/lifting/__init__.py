"""Turns tensors, such as masks and biases, into formulas of the position."""
