"""The `torch.compile` entry point, and what follows the pass."""
