"""Fine-tunes DistilGPT-2 with Trainer on fused kernels. Needs transformers and accelerate.

With `--compile`, Trainer compiles the whole model with our backend.
"""

import sys
import tempfile

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

import attnrewrite.integrations.accelerate  # for torch_compile_backend="attnrewrite"
import attnrewrite.integrations.transformers  # noqa: F401, for attn_implementation="attnrewrite"

NAME = "distilbert/distilgpt2"
TEXTS = ["The tide comes in twice a day.", "A lighthouse keeper climbs the stairs each evening to light the lamp."]


def train(attention: str, backend: str | None, steps: int, layers: int) -> list[float]:
    tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}  # so that two runs can be compared
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation=attention, n_layer=layers, **no_dropout)
    model.get_input_embeddings().requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            torch_compile_backend=backend,
            max_steps=steps,
            logging_steps=1,
            save_strategy="no",
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
        trainer = Trainer(model, arguments, collator, train_dataset=[tokenizer(text) for text in TEXTS])
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main(steps: int = 5, layers: int = 6, compiled: bool = False) -> tuple[list[float], list[float]]:
    eager = train("eager", None, steps, layers)
    losses = train("attnrewrite", "attnrewrite" if compiled else None, steps, layers)
    print(f"losses: {losses}\neager's: {eager}")
    return losses, eager


if __name__ == "__main__":
    main(compiled="--compile" in sys.argv)
