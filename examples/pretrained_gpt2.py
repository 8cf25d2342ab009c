"""Runs pretrained GPT-2, with its own plain attention code, on fused kernels. Needs transformers."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnrewrite

NAME = "openai-community/gpt2"
PROMPTS = ["The first man to walk on the", "Once upon a time, in a village by the sea, there lived an old"]


def main() -> tuple[attnrewrite.Report, float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation="eager").to(device).eval()
    batch = dict(tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device))
    batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)

    with torch.no_grad(), attnrewrite.record() as report:
        options = {"force": True}  # on a CPU, prompts this short would be left alone
        logits = torch.compile(model, backend="attnrewrite", options=options)(**batch).logits
        eager = model(**batch).logits

    error = ((logits - eager).norm() / eager.norm()).item()
    print(f"{report}\nrelative difference from eager: {error:.1e}")
    for prompt, token in zip(PROMPTS, logits[:, -1].argmax(-1), strict=True):
        print(f"{prompt} ->{tokenizer.decode(token)}")
    return report, error


if __name__ == "__main__":
    main()
