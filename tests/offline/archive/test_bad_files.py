"""Files that are wrong, damaged or hostile get one line, and none of their code runs."""

import io
import json
import os
import pickle
import random
import zipfile
from pathlib import Path

import pytest
import torch

import attnrewrite
from attnrewrite.offline.archive import container, programs
from attnrewrite.offline.archive.programs import CONFIGS, INPUTS, MODEL
from attnrewrite.spec import parse
from tests.offline.models import export

ROUNDS = int(os.environ.get("FUZZ", "400"))
PAYLOAD = "__import__('os').mkdir('ran')"


class MakesAFolder:
    def __reduce__(self):
        return os.makedirs, ("ran", 0o777, True)


def entries_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write(entries, path="bad.pt2", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(f"model/{name}", data)
    return Path(path)


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "because"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"PK", "truncated"),
        (pickled({"weight": torch.ones(2)}), "a state dict"),
        (pickle.dumps({"weight": 1}), "a pickle"),
        (b"\x08\x09\x12\x07pytorch", "an ONNX model"),
        ((2).to_bytes(8, "little") + b"{}", "a safetensors file"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"import torch", "not a .pt2 archive"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_other_kinds(content, because, saved, refused):
    if content is not None:
        Path("bad.pt2").write_bytes(content)
    refused("rewrite", "bad.pt2", "-o", "out.pt2", because=because)
    refused("explain", "bad.pt2", because=because)
    refused("verify", saved[1], "bad.pt2", because=because)
    assert not Path("out.pt2").exists()


def test_torchscript_and_damage(saved, refused):
    torch.jit.trace(torch.nn.ReLU(), torch.ones(2)).save("bad.pt2")
    refused("explain", "bad.pt2", because="a TorchScript module")
    whole, weight = saved[1].read_bytes(), entries_of(saved[1])["data/weights/weight_0"]
    Path("bad.pt2").write_bytes(whole[: len(whole) // 2])
    refused("explain", "bad.pt2", because="truncated or damaged")
    Path("bad.pt2").write_bytes(whole.replace(weight, weight[::-1]))
    refused("explain", "bad.pt2", because="Bad CRC")
    Path("bad.pt2").write_bytes(whole + whole)
    refused("explain", "bad.pt2", because="truncated or damaged")  # some builds of Python refuse it before we do
    refused("explain", write(entries_of(saved[1]) | {"data/weights/weight_0": b""}), because="has no data for")


def test_limits(saved, refused, monkeypatch):
    entries = entries_of(saved[1])
    monkeypatch.setattr(container, "SPARE_BYTES", 2**20)
    refused(
        "explain", write(entries | {"extra/x": bytes(2**23)}, compression=zipfile.ZIP_DEFLATED), because="would unpack"
    )
    inner = write({"data.pkl": bytes(2**23)}, compression=zipfile.ZIP_DEFLATED).read_bytes()
    refused("explain", write(entries | {INPUTS: inner}), because="would unpack")
    refused("explain", write(entries | {MODEL: b"[" * 100_000}), because="RecursionError")
    monkeypatch.setattr(container, "MAX_ENTRIES", 5)
    refused("explain", saved[1], because="limit of 5 entries")
    monkeypatch.setattr(container, "MAX_BYTES", 1000)
    refused("explain", saved[1], because="larger than the limit")


def edit(entry, change):
    def attack(entries):
        change(data := json.loads(entries[entry]))
        return {entry: json.dumps(data)}

    return attack


def graph(model):
    return model["graph_module"]["graph"]


def signature(model):
    return model["graph_module"]["module_call_graph"][0]["signature"]


def sized(text):
    return {"as_expr": {"expr_str": text, "hint": {"as_int": 2}}}


def with_size(text, name="x"):
    return edit(
        MODEL,
        lambda x: graph(x)["tensor_values"].update({name: graph(x)["tensor_values"]["x"] | {"sizes": [sized(text)]}}),
    )


def with_output(context):
    spec = [1, {"type": "builtins.dict", "context": json.dumps(context), "children_spec": []}]
    return edit(MODEL, lambda x: signature(x).update(out_spec=json.dumps(spec)))


def with_weight(name, **fields):
    return edit(CONFIGS[0], lambda x: x["config"].update({name: next(iter(x["config"].values())) | fields}))


ATTACKS = {
    "example inputs": lambda _: {INPUTS: pickled(((MakesAFolder(),), {}))},
    "old weights": lambda _: {"data/weights/model.pt": pickled({"a": MakesAFolder()})},
    "library": lambda _: {"data/aotinductor/model/model.so": b"\x7fELF"},
    "pickled weight": with_weight("a", use_pickle=True),
    "pickled weight, disguised": with_weight("metadata", use_pickle={"a": "b"}),
    "object": with_weight("a", path_name="opaque_obj_0"),
    "name of a weight": with_weight(f'a"), {PAYLOAD}, ("'),
    "size": with_size(PAYLOAD),
    "size, disguised": with_size(PAYLOAD, "metadata"),
    "size in a string": with_size(f'Max(1, "{PAYLOAD}")'),
    "size in a map": with_size({PAYLOAD: 1}),
    "size without end": with_size("Pow(Pow(9, 8), Pow(9, 8))"),
    "guard": edit(MODEL, lambda x: x.update(guards_code=[PAYLOAD])),
    "guard by attribute": edit(MODEL, lambda x: x.update(guards_code=["torch.os.mkdir('ran')"])),
    "operator": edit(MODEL, lambda x: graph(x)["nodes"][0].update(target="torch.os.mkdir")),
    "operator on files": edit(MODEL, lambda x: graph(x)["nodes"][0].update(target="torch.ops.aten.from_file.default")),
    "keyword": edit(MODEL, lambda x: graph(x)["nodes"][0]["inputs"][0].update(name="a=print(1), b")),
    "argument": edit(MODEL, lambda x: signature(x).update(forward_arg_names=["x", "keep=print(1)"])),
    "constant input": edit(MODEL, lambda x: graph(x)["inputs"].append({"as_string": f"' + {PAYLOAD} + '"})),
    "name of a keyword input": edit(
        MODEL, lambda x: signature(x).update(in_spec=signature(x)["in_spec"].replace('"[]"', r'"[\"k,z:print(1)\"]"'))
    ),
    "enum": with_output([{"__enum__": True, "fqn": "this:s", "name": "a"}]),
    "default factory": with_output({"default_factory_module": "this"}),
}


@pytest.mark.parametrize("name", ATTACKS)
def test_what_could_run_code_is_refused(name, saved, refused):
    entries = entries_of(saved[1])
    refused("explain", write(entries | ATTACKS[name](entries)), because="pass --trust")
    assert not Path("ran").exists()


def test_trust_loads_it(saved, run):
    entries = entries_of(saved[1])
    run("explain", write(entries | ATTACKS["example inputs"](entries)), "--trust")
    assert Path("ran").is_dir()


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    torch.export.save(attnrewrite.rewrite(export()), path := tmp_path_factory.mktemp("fused") / "fused.pt2")
    return path


def test_a_file_from_a_later_release(fused, refused):
    entries = entries_of(fused)
    path = write(entries | {MODEL: entries[MODEL].replace(rb"{\"format\":1", rb"{\"format\":2")})
    refused("explain", path, because="format 2, and this release reads 1; upgrade attnrewrite")
    program = torch.export.load(path)
    with pytest.raises(ValueError, match="upgrade attnrewrite"):
        program.module()(*program.example_inputs[0])


ODD = [
    None,
    True,
    0,
    -1,
    1,
    7,
    2**70,
    10**400,
    0.5,
    float("nan"),
    "",
    "add",
    "load",
    "float",
    "int",
    "bool",
    "\ud800",
    [],
    {},
]


def mutated(data, draw):
    """JSON data with one place changed."""
    if not isinstance(data, list | dict) or not data or draw.random() < 0.08:
        return draw.choice([*ODD, [data], {"a": data}])
    place, data = draw.choice(list(data) if isinstance(data, dict) else range(len(data))), data.copy()
    if draw.random() < 0.08:
        del data[place]
    else:
        data[place] = mutated(data[place], draw)
    return data


def scrambled(data, draw):
    at = draw.choice([draw.randrange(len(data)), len(data) - 1 - draw.randrange(min(len(data), 1200))])
    return data[:at] + draw.randbytes(draw.randrange(4)) + data[at + draw.choice([0, 1, 2, 3, len(data)]) :]


def test_fuzzed_archives_give_only_clean_errors(fused, run):
    entries, refusals = entries_of(fused), 0
    for seed in range(ROUNDS):
        draw, path = random.Random(seed), Path("bad.pt2")
        if seed % 3 == 0:
            path.write_bytes(scrambled(fused.read_bytes(), draw))
        elif seed % 3 == 1:
            name = draw.choice(list(entries))
            write(entries | {name: scrambled(entries[name], draw)})
        else:
            name = draw.choice([MODEL, MODEL, *CONFIGS])
            write(entries | {name: json.dumps(mutated(json.loads(entries[name]), draw))})
        try:
            (programs.inspect if seed % 10 else programs.load)(path)
        except container.BadFile as error:
            assert "\n" not in str(error), seed
            refusals += 1
    assert ROUNDS / 4 < refusals < ROUNDS


def test_fuzzed_specs_are_refused_or_whole():
    program, refusals = torch.export.load(Path(__file__).parents[1] / "samples" / "format_1.pt2"), 0
    specs = [x.args[6] for x in program.graph.nodes if "attnrewrite" in str(x.target)]
    for seed in range(10 * ROUNDS):
        draw = random.Random(seed)
        text = draw.choice(specs)
        text = (
            json.dumps(mutated(json.loads(text), draw))
            if seed % 4
            else scrambled(text.encode(), draw).decode("latin-1")
        )
        try:
            assert parse(parse(text).text).text == parse(text).text, seed
        except ValueError as error:
            assert str(error).startswith("not a valid attention spec") and len(str(error)) < 300, seed
            refusals += 1
    assert 5 * ROUNDS < refusals < 10 * ROUNDS


@pytest.mark.parametrize(
    ("op", "count", "limit"), [("exp", 300, "deeper than 200"), ("add", 40, "1,000,000"), ("exp", 20_000, "10,000")]
)
def test_limits_of_a_spec(op, count, limit, fused):
    text = next(x.args[6] for x in torch.export.load(fused).graph.nodes if "attnrewrite" in str(x.target))
    nodes = [["var", "float", "score", []], *([op, "float", None, [n] * (1 + (op == "add"))] for n in range(count))]
    with pytest.raises(ValueError, match=limit):
        parse(json.dumps(json.loads(text) | {"nodes": nodes}))
