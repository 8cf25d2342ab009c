import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import needs_triton

PRODUCTS = {"sm_80": "mma.sync", "sm_90": "wgmma.mma_async", "sm_100": "tcgen05.mma"}
CASES = ["causal_64", "padded_128", "everything", "single_64", "one_query", "windows_32", "image_64", "csr_64"]
CASES += ["jagged_64"]


def compiled_for(*arguments):
    command = [sys.executable, "-m", "tests.kernels.triton.ahead_of_time", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "unchecked" not in done.stderr, done.stderr
    return {(row["case"], row["kernel"]): row for row in map(json.loads, done.stdout.splitlines())}


@needs_triton
@pytest.mark.parametrize("arch", PRODUCTS)
def test_kernels_compile(arch):
    rows = compiled_for(arch, *CASES, *["packed_64", "sigmoid_64"] * (arch == "sm_90"))
    assert ("padded_128", "classify_kernel") in rows and ("padded_128", "list_kernel") in rows
    assert ("image_64", "bound_kernel") in rows and ("jagged_64", "work_list_kernel") in rows
    assert (("packed_64", "hopper_forward_kernel") in rows) == (arch == "sm_90")
    assert not any(row["fault"] or row["unused_barriers"] for row in rows.values())
    assert all(row["overlaps_products"] for (_, kernel), row in rows.items() if kernel.startswith("hopper"))
    assert ("one_query", "split_forward_kernel") in rows and ("windows_32", "pooled_backward_kernel") in rows
    for kernel in ("forward_kernel", "query_grad_kernel", "key_grad_kernel"):
        large = "hopper_" * (arch == "sm_90") + kernel
        assert all((case, kernel) in rows for case in ("everything", "single_64", "csr_64"))
        assert all(rows[case, large]["copy_engine"] == (arch == "sm_90") for case in ("causal_64", "jagged_64"))
        for row in (rows["causal_64", large], rows["padded_128", large], rows["image_64", large]):
            assert row["product"] == PRODUCTS[arch] and row["pipelined"]


@needs_triton
def test_the_backward_pass_of_five_products_compiles():
    """Its widest tiles fit shared memory, with a mask beside them too, and only few registers spill."""
    rows = compiled_for("sm_90", "--one-pass", "causal_64", "dense_128", "padded_128")
    for case in ("causal_64", "dense_128", "padded_128"):
        assert (case, "end_sums_kernel") in rows and (case, "hopper_query_grad_kernel") not in rows
        row = rows[case, "hopper_key_grad_kernel"]
        assert not row["fault"] and not row["unused_barriers"] and row["overlaps_products"] and row["spilled"] < 160


@needs_triton
def test_remainders_and_the_scan_compile():
    rows = compiled_for("sm_90", "difference_64", "scan_128")
    kernels = ("difference_64", "hopper_forward_kernel"), ("difference_64", "hopper_key_grad_kernel")
    for row in map(rows.__getitem__, (*kernels, ("scan_128", "scan_kernel"))):
        assert not row["fault"] and row["pipelined"] and row["overlaps_products"] and row["spilled"] < 96


@needs_triton
def test_heads_of_other_sizes_take_the_hopper_kernels():
    rows = compiled_for("sm_90", "causal_72", "latent_192", "padded_256")
    ours = {key: row for key, row in rows.items() if key[1].endswith(("forward_kernel", "grad_kernel"))}
    schemes = {key[0]: [] for key in ours}
    for (case, kernel), row in sorted(ours.items(), key=lambda item: item[0][1].split("_")[1]):
        assert not row["fault"] and not row["unused_barriers"] and row["overlaps_products"] and row["spilled"] < 96
        schemes[case].append(kernel.split("_")[0])
    assert schemes == {  # for the output, the gradient of the keys, and that of the queries
        "causal_72": ["hopper", "hopper", "hopper"],
        "latent_192": ["hopper", "relay", "hopper"],
        "padded_256": ["hopper", "relay", "relay"],
    }
    assert rows["latent_192", "hopper_forward_kernel"]["tile"][:2] == [128, 128]


@needs_triton
@pytest.mark.parametrize(
    ("first", "second", "side"),
    [("packed_short_128", "packed_long_128", 64), ("packed_long_128", "packed_short_128", 128)],
)
def test_jagged_sequences_take_large_blocks_by_their_real_lengths(first, second, side):
    """Both calls state the same limit. The second keeps the kernel of the first."""
    rows = compiled_for("sm_90", first, second)
    for row in (rows[first, "hopper_forward_kernel"], rows[second, "hopper_forward_kernel"]):
        assert row["tile"][:2] == [side, side]
        assert not row["fault"] and not row["unused_barriers"] and row["overlaps_products"]


@needs_triton
@pytest.mark.parametrize(("arch", "forward"), [("sm_90", "wide_forward_kernel"), ("sm_86", "slab_forward_kernel")])
def test_wide_heads_compile(arch, forward):
    rows = compiled_for(arch, "causal_512")
    for kernel in (forward, "chunk_tiles_kernel", "chunk_key_grad_kernel", "chunk_query_grad_kernel"):
        row = rows["causal_512", kernel]
        assert not row["fault"] and not row["unused_barriers"] and row["pipelined"]
        assert arch != "sm_90" or (row["overlaps_products"] and not row["spilled"])
