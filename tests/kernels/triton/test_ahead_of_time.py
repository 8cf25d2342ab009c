import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import needs_triton
from tests.kernels.triton.gpus import SHARED_KB

PRODUCTS = dict.fromkeys(("sm_80", "sm_89", "sm_120"), "mma.sync") | {"sm_100": "tcgen05.mma", "gfx942": "v_mfma"}
FORMULAS = ["causal_64", "padded_128", "everything", "single_64", "image_64", "jagged_64"]
PASSES = "forward_kernel", "query_grad_kernel", "key_grad_kernel"
TANGENTS = "tangent", "query_tangent", "key_tangent"
MOST_SPILLED = {"everything": 1024, "single_64": 1024, "scan_128": 512}  # bytes


def compiled_for(*arguments):
    command = [sys.executable, "-m", "tests.kernels.triton.ahead_of_time", *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "unchecked" not in done.stderr and "error:" not in done.stderr, done.stderr  # LLVM prints, and goes on
    return {(row["case"], row["kernel"]): row for row in map(json.loads, done.stdout.splitlines())}


@needs_triton
def test_kernels_compile_for_hopper():
    others = "one_query", "windows_32", "teams_32", "csr_64", "packed_64", "sigmoid_64", "image_128+8bit"
    rows = compiled_for("sm_90", *FORMULAS, *others)
    assert ("image_128+8bit", "hopper_eight_bit_kernel") in rows
    assert_formulas_compiled(rows, "hopper_", "wgmma.mma_async")
    assert ("packed_64", "hopper_forward_kernel") in rows and ("teams_32", "team_query_grad_kernel") in rows
    assert not any(row["fault"] or row["unused_barriers"] for row in rows.values())
    assert all(row["overlaps_products"] for (_, kernel), row in rows.items() if kernel.startswith("hopper"))
    assert ("one_query", "split_forward_kernel") in rows and ("windows_32", "pooled_backward_kernel") in rows
    assert all(("csr_64", kernel) in rows for kernel in PASSES)
    assert_fit(rows, "sm_90")


@needs_triton
@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_formulas_compile_for_other_gpus(arch):
    assert_formulas_compiled(compiled_for(arch, *FORMULAS), "", PRODUCTS[arch])


def assert_formulas_compiled(rows, prefix, product):
    assert ("padded_128", "classify_kernel") in rows and ("padded_128", "list_kernel") in rows
    assert ("image_64", "bound_kernel") in rows and ("jagged_64", "work_list_kernel") in rows
    for kernel in PASSES:
        assert all(rows[case, kernel]["product"] for case in ("everything", "single_64")), "it may be only a trap"
        assert all(rows[case, prefix + kernel]["copy_engine"] == bool(prefix) for case in ("causal_64", "jagged_64"))
        for row in (rows[case, prefix + kernel] for case in ("causal_64", "padded_128", "image_64")):
            assert row["product"] == product and row["pipelined"]


def assert_fit(rows, arch):
    """A kernel that the assembler starves has few registers, and spills kilobytes."""
    for key, row in rows.items():
        assert row["shared"] <= SHARED_KB[arch] * 1024, key
        assert row["registers"] <= (512 if arch == "gfx942" else 255), key
        assert row["spilled"] <= MOST_SPILLED.get(key[0], 256), (key, row)


@needs_triton
@pytest.mark.parametrize("arch", PRODUCTS)
def test_every_portable_scheme_fits(arch):
    on_amd, in_one_pass, in_teams = arch == "gfx942", SHARED_KB[arch] == 99, PRODUCTS[arch] == "mma.sync"
    wanted = {
        "cap_128": ["forward", *(["begin_sums", "end_sums"] if in_one_pass else ["query_grad"]), "key_grad"],
        "one_query": ["split_forward"],
        "windows_32": ["pooled_forward", "pooled_backward"],
        "causal_512": ["slab_forward", "chunk_tiles", "chunk_key_grad", "chunk_query_grad"],
        "csr_64": ["forward", "query_grad", "key_grad"],
        "causal_64+tangent": TANGENTS,
    }
    wanted |= {"teams_32": ["team_query_grad"]} if in_teams else {}
    wanted |= {"jagged_64": ["work_list"], "by_distance": ["query_grad"]} if on_amd else {"scan_128": ["scan"]}
    wanted |= {"single_128": ["forward"]} if arch == "sm_100" else {}  # its first tile overflows tensor memory
    wanted |= {} if arch in ("sm_80", "gfx942") else {"causal_128+8bit": ["quantise", "eight_bit", "forward"]}
    rows = compiled_for(arch, "--one-pass", *wanted)
    assert all(row["product"] for (case, name), row in rows.items() if case != "csr_64" and "forward" in name)
    assert all(rows["causal_64+tangent", f"{x}_kernel"]["product"] for x in TANGENTS)
    assert {(case, f"{kernel}_kernel") for case, kernels in wanted.items() for kernel in kernels} <= rows.keys()
    assert_fit(rows, arch)
    forward = rows["cap_128", "forward_kernel"]
    assert forward["product"] == PRODUCTS[arch]
    assert not in_teams or forward["warps"] == [["4", "1"]], "each warp should take whole rows"
    assert not on_amd or not any(row["assumes_small_tensors"] for row in rows.values())


@needs_triton
def test_the_backward_pass_of_five_products_compiles():
    """Its widest tiles fit shared memory, with a mask beside them too, and only few registers spill."""
    rows = compiled_for("sm_90", "--one-pass", "causal_64", "dense_128", "padded_128")
    for case in ("causal_64", "dense_128", "padded_128"):
        assert (case, "end_sums_kernel") in rows and (case, "hopper_query_grad_kernel") not in rows
        row = rows[case, "hopper_key_grad_kernel"]
        assert not row["fault"] and not row["unused_barriers"] and row["overlaps_products"] and row["spilled"] < 160


@needs_triton
def test_remainders_the_scan_tangents_and_a_plain_product_compile():
    rows = compiled_for("sm_90", "difference_64", "scan_128", "product_64", "causal_64+tangent")
    kernels = ("difference_64", "hopper_forward_kernel"), ("difference_64", "hopper_key_grad_kernel")
    kernels += ("product_64", "hopper_key_grad_kernel"), *(("causal_64+tangent", f"{x}_kernel") for x in TANGENTS)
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
def test_wide_heads_compile():
    rows = compiled_for("sm_90", "causal_512")
    for kernel in ("wide_forward_kernel", "chunk_tiles_kernel", "chunk_key_grad_kernel", "chunk_query_grad_kernel"):
        row = rows["causal_512", kernel]
        assert not row["fault"] and not row["unused_barriers"] and row["pipelined"]
        assert row["overlaps_products"] and not row["spilled"]
