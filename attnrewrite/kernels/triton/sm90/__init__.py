"""The scheme for Hopper, written in Gluon."""
