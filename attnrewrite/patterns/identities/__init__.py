"""The table of identities, which restate code as the plain attention that it amounts to."""

from .custom_softmax import custom_softmax
from .diagonals import diagonals_of_chunks
from .einsums import long_einsums
from .flex_calls import flex_calls
from .mixes import one_product_for_each_softmax
from .native_layers import native_layers
from .nested import pads_of_nested_tensors
from .parts import one_product_for_each_block, parts_on_their_own
from .powers import powers
from .quotients import dividing_first
from .reshapes import reshapes_out_of_place
from .restatement import Identity, Restatement
from .row_sums import row_sums
from .unpads import unpads_without_a_total

# In the order in which they are applied. The report shows the name.
IDENTITIES: dict[str, Identity] = {
    "from a native layer": native_layers,
    "from a call of FlexAttention": flex_calls,
    "from a custom softmax": custom_softmax,
    "with the values of a nested tensor": pads_of_nested_tensors,
    "with a total for the unpad": unpads_without_a_total,
    "with an einsum in steps": long_einsums,
    "without a reshape in place": reshapes_out_of_place,
    "with windows for the diagonals of its chunks": diagonals_of_chunks,
    "with a power as an exponential": powers,
    "with row sums as a product": row_sums,
    "with the division ahead of the product": dividing_first,
    "as one product for each softmax": one_product_for_each_softmax,
    "as one product for each block of scores": one_product_for_each_block,
    "with parts of the weights computed on their own": parts_on_their_own,
}

__all__ = ["IDENTITIES", "Identity", "Restatement"]
