import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import attnrewrite
from attnrewrite import Report
from tests.helpers import check
from tests.offline.models import Model, Wrapped, export, inputs, returns_its_weights

ROOT = Path(attnrewrite.__file__).parents[1]
SAMPLES = Path(__file__).parents[1] / "offline" / "samples"


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.mark.parametrize("arguments", [["--help"], ["rewrite", "-h"], ["--version"]])
def test_help_needs_no_torch(arguments):
    done = python("-X", "importtime", "-m", "attnrewrite", *arguments)
    assert "attnrewrite" in done.stdout and " click\n" in done.stderr and " torch\n" not in done.stderr


def test_rewrite_verify_and_explain(saved, run):
    model, source = saved
    table = run("rewrite", source, "-o", "out.pt2", "--target", "cuda", "--report", "r.json").output
    assert all(part in table for part in ("2 x layers.*", "models.py:", "triton", "causal & data", "2 of 2"))
    report = Report.from_json(Path("r.json").read_text())
    assert [(site.module, site.kernel) for site in report.sites] == [("layers.0", "triton"), ("layers.1", "triton")]
    extras = {"notes.txt": ""}
    check(model, *inputs(3, 7), rewritten=torch.export.load("out.pt2", extra_files=extras).module(), wide=False)
    assert extras == {"notes.txt": "kept"} and sorted(os.listdir()) == ["out.pt2", "r.json"]
    assert all(
        part in run("verify", source, "out.pt2").output for part in ("time", "peak memory", "agree within 0.001")
    )
    again = json.loads(run("explain", "--json", "out.pt2", "--fail-on-missed").stdout)
    assert [x["reason"].endswith("it was rewritten before") for x in again["sites"]] == [True, True]
    torch.manual_seed(1234)
    torch.export.save(export(Model()), "other.pt2")
    assert "differ" in run("verify", source, "other.pt2", status=1).output


def test_a_portable_file_loads_and_compiles_ahead_of_time_without_us(saved, run):
    model, source = saved
    run("rewrite", source, "-o", "out.pt2", "--portable")
    torch.save((args := inputs(3, 7), model(*args)), "case.pt")
    script = """
import sys, torch
sys.modules["attnrewrite"] = None
program, (args, want) = torch.export.load("out.pt2"), torch.load("case.pt")
assert "scaled_dot_product_attention" in str(program) and "aten.softmax" not in str(program)
compiled = torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program, package_path="aot.pt2"))
for run in (program.module(), compiled):
    torch.testing.assert_close(run(*args), want)
"""
    python("-c", script)
    assert "AOTInductor package" in run("explain", "aot.pt2", status=2).output


def test_models_of_transformers_match_eager_in_a_new_process(run):
    library = pytest.importorskip("transformers")
    common, batch = {"attn_implementation": "eager", "use_cache": False, "vocab_size": 50}, Dim("batch", max=64)
    text = {0: batch, 1: Dim("length", max=64)}

    def tokens(size, length):
        keep = torch.arange(length) >= torch.arange(size)[:, None]
        return {"input_ids": torch.randint(50, (size, length)), "attention_mask": keep.long()}

    image = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8}
    models = {
        "gpt2": (library.GPT2LMHeadModel(library.GPT2Config(n_layer=2, n_head=2, n_embd=16, **common)), tokens),
        "t5": (library.T5EncoderModel(library.T5Config(num_layers=2, d_model=16, d_kv=8, d_ff=16, **common)), tokens),
        "vit": (
            library.ViTModel(library.ViTConfig(**image, **common)),
            lambda size, _: {"pixel_values": torch.randn(size, 3, 32, 32)},
        ),
    }
    for name, (model, draw) in models.items():
        sizes = {key: {0: batch} if name == "vit" else text for key in draw(2, 9)}
        torch.export.save(torch.export.export(model.eval(), (), draw(2, 9), dynamic_shapes=sizes), f"{name}.pt2")
        torch.save((kwargs := draw(3, 14), model(**kwargs)[0]), f"{name}.pt")
    rewrite = f"""
import sys
from attnrewrite.cli import main
for name in {list(models)}:
    main(["rewrite", f"{{name}}.pt2", "-o", f"{{name}}.pt2"], standalone_mode=False)
assert "transformers" not in sys.modules
"""
    assert python("-c", rewrite).stdout.count("2 of 2 attention sites") == 2
    load = f"""
import attnrewrite, torch, transformers.modeling_outputs
for name in {list(models)}:
    program, (kwargs, want) = torch.export.load(f"{{name}}.pt2"), torch.load(f"{{name}}.pt")
    out = program.module()(**kwargs)
    assert isinstance(out, transformers.utils.ModelOutput) and "aten.softmax" not in str(program)
    torch.testing.assert_close(out[0], want)
"""
    python("-c", load)


def test_explain_a_factory(run):
    done = python("-m", "attnrewrite", "explain", "tests.offline.models:factory", "--json", "--html", "r.html")
    assert [x["module"] for x in json.loads(done.stdout)["sites"]] == ["layers.0", "layers.1"]
    assert "rewritten to cpp" in Path("r.html").read_text()
    run("explain", "tests.offline.models:factory_with_a_miss")
    assert (
        "do not return them"
        in run("explain", "tests.offline.models:factory_with_a_miss", "--fail-on-missed", status=1).output
    )


@pytest.mark.parametrize("fn", [returns_its_weights, lambda q, k, v: q + k + v])
def test_fail_on_missed_for_a_file(fn, run):
    torch.export.save(torch.export.export(Wrapped(fn), tuple(torch.randn(3, 2, 6, 4))), "model.pt2")
    run("explain", "model.pt2", "--fail-on-missed", status=1)


def test_a_file_that_calls_a_kernel_has_no_miss(run):
    model = Wrapped(torch.nn.functional.scaled_dot_product_attention)
    torch.export.save(torch.export.export(model, tuple(torch.randn(3, 1, 2, 6, 4))), "model.pt2")
    assert "already fused" in run("explain", "model.pt2", "--fail-on-missed").output


def test_verify_sees_edited_inputs_and_needs_numbers(run):
    for name, fn in {
        "a": lambda x: x.mul_(2) * 0,
        "b": lambda x: x.mul_(3) * 0,
        "nan": lambda x: x * torch.nan,
    }.items():
        torch.export.save(torch.export.export(Wrapped(fn), (torch.ones(3),)), f"{name}.pt2")
    run("verify", "a.pt2", "a.pt2")
    run("verify", "a.pt2", "b.pt2", status=1)
    assert "only NaN" in run("verify", "nan.pt2", "a.pt2", status=1).output


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch cannot save such a program")
def test_vmap_needs_no_trust_and_is_left_alone(run):
    fn = torch.vmap(lambda x: (x @ x.mT).softmax(-1) @ x)
    torch.export.save(torch.export.export(Wrapped(fn), (torch.randn(2, 3, 6, 4),)), "model.pt2")
    assert "under torch.func.vmap" in json.loads(run("explain", "model.pt2", "--json").stdout)["sites"][0]["reason"]


def test_doctor(run):
    lines = {x.split()[0]: x for x in run("doctor").output.splitlines() if x.strip()}
    assert torch.__version__ in lines["torch"] and "cpu" in lines["tiled"] and "pip install torch-npu" in lines["npu"]


@pytest.mark.parametrize(("compiler", "shown"), [("false -m64", "false -m64"), ("missing++", "none:"), ("'", "none:")])
def test_doctor_names_the_compiler_that_builds(run, monkeypatch, compiler, shown):
    monkeypatch.setattr("attnrewrite.cli.diagnosis.KERNELS", ())  # a failed build would be remembered
    monkeypatch.setenv("CXX", compiler)
    (line,) = (x for x in run("doctor").output.splitlines() if x.startswith("C++ compiler"))
    assert shown in line


def test_bad_arguments(saved, refused):
    source = saved[1]
    refused("rewrite", source, "-o", "no/out.pt2", because="cannot write no/out.pt2")
    refused("rewrite", source, "-o", "x" * 300, because="too long")
    refused("explain", "sys:exit", because="SystemExit")
    refused("rewrite", source, "-o", ".", because="it is a folder")
    refused("rewrite", source, "-o", "out.pt2", "--report", source, because="named twice")
    refused("rewrite", source, "-o", "out.pt2", "--kernel", "fast", because="unknown kernel 'fast'")
    refused("explain", "no_such_module:make", because="No module named 'no_such_module'")
    refused("explain", "tests.offline.models:factory", "--target", "cuda", because="for .pt2 files")
    refused("verify", source, source, "--device", "tpu", because="running on tpu")
    assert not os.listdir()


def test_a_failure_leaves_an_existing_file_whole(saved, refused, monkeypatch):
    def fill_the_disk(program, file, **options):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    Path("out.pt2").write_text("precious")
    monkeypatch.setattr(torch.export, "save", fill_the_disk)
    refused("rewrite", saved[1], "-o", "out.pt2", because="No space left")
    assert os.listdir() == ["out.pt2"] and Path("out.pt2").read_text() == "precious"


def test_the_program_of_format_1_still_runs(run):
    """Never write this sample anew. It holds its inputs, and returns the differences from the plain code's results."""
    program = torch.export.load(SAMPLES / "format_1.pt2")
    assert str(program).count("attnrewrite.stored_attention") == 3
    assert all(x.abs().max() < 1e-5 for x in program.module()(*program.example_inputs[0]))
    assert "3 of 3" in run("explain", SAMPLES / "format_1.pt2").output
