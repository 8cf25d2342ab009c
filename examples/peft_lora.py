"""Trains LoRA adapters on packed sequences and fused kernels, without a compiler. Needs transformers and peft."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

import attnrewrite.integrations.transformers  # noqa: F401, as it registers the name

NAME = "distilbert/distilgpt2"
TEXTS = ["The tide comes in twice a day.", "A lighthouse keeper climbs the stairs each evening to light the lamp."]


def train(attention: str, steps: int) -> list[float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    base = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation=attention)
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    model.to(device).eval()  # without dropout, so that two runs can be compared
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    packed = DataCollatorWithFlattening()([tokenizer(text) for text in TEXTS])  # one row, whose positions restart
    batch = {name: x.to(device) for name, x in packed.items()}
    optimizer, losses = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.5), []
    for _ in range(steps):
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main(steps: int = 5) -> tuple[list[float], list[float]]:
    losses, eager = train("attnrewrite", steps), train("eager", steps)
    print(f"losses: {losses}\neager's: {eager}")
    return losses, eager


if __name__ == "__main__":
    main()
