"""The command `doctor --test`: it tests and times each kernel that this machine can run."""
