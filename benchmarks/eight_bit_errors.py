"""The error of `precision="8bit"` in pretrained models of transformers, at each site and in the model's output.

A model is an id on the Hugging Face Hub, or a folder. A language model reads Python's reference manual, and a vision
model looks at `--image`. Without a GPU, set TRITON_INTERPRET=1.
"""

import argparse
import statistics
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers
from torch.overrides import TorchFunctionMode

import attnrewrite
from benchmarks.measure import relative_error


class Outliers(TorchFunctionMode):
    """Notes how far the greatest number of a head of queries, keys or values lies above its median magnitude."""

    def __init__(self):
        super().__init__()
        self.ratios = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention:
            heads = (x.float().abs().flatten(2) for x in args[:3])
            self.ratios += [float((x.amax(2) / x.median(2).values).max()) for x in heads]
        return function(*args, **kwargs or {})


def language_model(name, arguments, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float16).to(device)
    text = topics["specialnames"]
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    ids = ids[:, : min(arguments.tokens, model.config.max_position_embeddings)].to(device)

    def compare(ours, half):
        before, after = (F.cross_entropy(x[0, :-1].float(), ids[0, 1:]).exp() for x in (half, ours))
        return f"perplexity {before:.2f} in half precision and {after:.2f} in 8 bits"

    return lambda: model(ids, use_cache=False).logits, compare


def vision_model(name, arguments, device):
    from PIL import Image

    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float16).to(device)
    side = int(arguments.tokens**0.5) * model.config.patch_size
    pixels = torch.tensor(bytearray(Image.open(arguments.image).convert("RGB").resize((side, side)).tobytes()))
    pixels = (pixels.view(1, side, side, 3).permute(0, 3, 1, 2) / 127.5 - 1).to(device, torch.float16)
    resizing = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}

    def compare(ours, half):
        return f"features off by {relative_error([ours], [half]):.1%}"

    return lambda: model(pixels, **resizing).last_hidden_state, compare


@torch.no_grad()
def measure(name, arguments):
    sees = hasattr(transformers.AutoConfig.from_pretrained(name), "patch_size")
    run, compare = (vision_model if sees else language_model)(name, arguments, arguments.device)
    with Outliers() as outliers:
        half = run()
    options = {"precision": "8bit", "kernel": "triton", "compiler": "eager", "strict": True}
    with attnrewrite.record() as report:
        ours = torch.compile(run, backend="attnrewrite", options=options)()
    errors, kept = [x.error for x in report.precisions], sum(not x.objection for x in report.precisions)
    print(
        f"{name}, {half.size(1)} tokens, outliers up to {max(outliers.ratios):.0f} times the median: "
        f"{kept} of {len(errors)} sites in 8 bits; their worst heads are off by {statistics.median(errors):.1%} "
        f"at the median and {max(errors):.1%} at most; {compare(ours, half)}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--image", help="a photograph, for vision models")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    for name in arguments.models:
        torch.compiler.reset()
        measure(name, arguments)


if __name__ == "__main__":
    main()
