"""The table of identities, which restate code as the plain attention that it amounts to."""

from .nested import pads_of_nested_tensors
from .restatement import Identity, Restatement
from .totals import unpads_without_a_total

# In the order in which they are applied. The report shows the name.
IDENTITIES: dict[str, Identity] = {
    "the pad of a nested tensor": pads_of_nested_tensors,
    "an unpad without a total": unpads_without_a_total,
}

__all__ = ["IDENTITIES", "Identity", "Restatement"]
