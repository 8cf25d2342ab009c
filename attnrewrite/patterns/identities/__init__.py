"""The table of identities, which restate code as the plain attention that it amounts to."""

from .custom_softmax import custom_softmax
from .flex_calls import flex_calls
from .native_layers import native_layers
from .restatement import Identity, Restatement

# In the order in which they are applied. The report shows the name.
IDENTITIES: dict[str, Identity] = {
    "a native layer": native_layers,
    "a call of FlexAttention": flex_calls,
    "a custom softmax": custom_softmax,
}

__all__ = ["IDENTITIES", "Identity", "Restatement"]
