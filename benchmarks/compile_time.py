"""What the pass adds to compile time, on a Llama of several depths. Needs transformers."""

import argparse
import gc
import time
from typing import Any
from unittest import mock

import torch
import transformers

from attnrewrite.compile import backend
from attnrewrite.rewriting.rewriter import rewrite_graphs


def first_call_seconds(layers: int, **compile_arguments: Any) -> tuple[float, float]:
    """The time of the whole first call, and the processor time of our pass within it."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=layers, use_cache=False, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
    tokens, spent = torch.randint(512, (2, 128)), []

    def timed(*args: Any, **kwargs: Any) -> Any:
        gc.disable()  # a collection of Dynamo's heap would be charged to the pass
        start = time.process_time()
        sites = rewrite_graphs(*args, **kwargs)
        spent.append(time.process_time() - start)
        gc.enable()
        return sites

    torch._dynamo.reset()
    with torch.no_grad(), torch._inductor.utils.fresh_cache(), mock.patch.object(backend, "rewrite_graphs", timed):
        start = time.perf_counter()
        torch.compile(model, **compile_arguments)(tokens, attention_mask=torch.ones_like(tokens))
        return time.perf_counter() - start, sum(spent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24, help="depth for the comparison with Inductor")
    parser.add_argument("--growth", type=int, nargs="*", default=[8, 24, 80], help="depths at which to time the pass")
    args = parser.parse_args()
    first_call_seconds(1, backend="attnrewrite")  # imports and toolchain probes count for neither side
    stock, _ = first_call_seconds(args.layers)
    ours, in_pass = first_call_seconds(args.layers, backend="attnrewrite")
    print(f"{args.layers} layers, empty caches: Inductor {stock:.1f} s, attnrewrite {ours:.1f} s")
    print(f"of which the pass {in_pass:.2f} s, {in_pass / stock:.1%} of Inductor's time")
    for layers in args.growth:
        _, in_pass = first_call_seconds(layers, backend="attnrewrite", options={"compiler": "eager"})
        print(f"{layers} layers: the pass takes {in_pass:.2f} s, {1e3 * in_pass / layers:.0f} ms a layer")


if __name__ == "__main__":
    main()
