"""Checks each new kernel against the plain formula, on a GPU or a release of Triton that we have never run on."""
