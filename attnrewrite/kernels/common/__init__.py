"""What our own kernels share."""
