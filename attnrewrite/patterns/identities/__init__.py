"""The table of identities, which restate code as the plain attention that it amounts to."""

from .restatement import Identity, Restatement

# In the order in which they are applied. The report shows the name.
IDENTITIES: dict[str, Identity] = {}

__all__ = ["IDENTITIES", "Identity", "Restatement"]
