"""Generates text from padded prompts on fused kernels, without a compiler. Needs transformers."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnrewrite.integrations.transformers  # noqa: F401, as it registers the name

NAME = "distilbert/distilgpt2"
PROMPTS = ["The first man to walk on the", "Once upon a time, in a village by the sea, there lived an old"]


def generate(attention: str, tokens: int) -> list[str]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left", pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation=attention).to(device)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
    ids = model.generate(**batch, max_new_tokens=tokens, do_sample=False, pad_token_id=tokenizer.pad_token_id)
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


def main(tokens: int = 20) -> tuple[list[str], list[str]]:
    texts, eager = generate("attnrewrite", tokens), generate("eager", tokens)
    print(*texts, f"the same as eager's: {texts == eager}", sep="\n")
    return texts, eager


if __name__ == "__main__":
    main()
