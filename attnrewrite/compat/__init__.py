"""Every private API of torch and Triton that we use, because those move between versions."""
