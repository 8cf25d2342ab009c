"""All that the report may tell a user to change in the code of a site.

`tests/report/test_advice.py` has, for each member, code that gets this advice, and the same code after following it.
"""

from enum import StrEnum


class Advice(StrEnum):
    ADD_A_DIMENSION = "give it a second dimension, of size 1"
    ADD_AFTERWARDS = "do that after a plain product"
    BATCH_WITHOUT_VMAP = "use a batch dimension instead"
    CHANGE_BEFORE_PADDING = "do that before padding"
    CHECK_THE_LENGTH = "for a length from `.item()`, call `torch._check(length > 0)`"
    CLEAN_AFTER_SOFTMAX = "move it there"
    DETACH_THE_MAXIMUM = "detach the maximum"
    DROP_THE_OTHER_USE = "drop that use, or do not return them"
    DROPOUT_LAST = "apply dropout last"
    FILL_WITH_INFINITY = "mask with -inf"
    FIX_THE_SIZE = "export with that size fixed"
    INDEX_BY_OFFSETS = "index by `(offsets[:-1, None] + positions).clamp(max=x.size(0) - 1)`"
    LARGER_EPSILON = "use an epsilon of 1e-30 or more"
    MASK_LAST = "scale the scores first, and apply the mask last"
    MASK_THE_PADDING = "mask them by comparing their position with `offsets.diff()`"
    NEED_NO_WEIGHTS = "call the layer with `need_weights=False`"
    PLAIN_PRODUCT = "use a plain product"
    REDISTRIBUTE = (
        "redistribute its inputs ahead of it, such as keys and values to `Replicate()`; "
        "the option `force` fuses it anyway, if no rank can fall back to eager alone"
    )
    SLICE_THE_OPERANDS = "slice the queries or keys instead"
    USE_SOFTMAX = "use `softmax`"
    WHOLE_MATRIX = "use `masked_fill` or `where` on the whole matrix"
    USE_FLOAT32 = "compute it in float32"
    WRITE_LATER = "move it after the second product"
