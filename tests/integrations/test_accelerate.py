import importlib

import pytest
import torch

import attnrewrite
from attnrewrite.compat.dynamo import lookup_backend

transformers, accelerate = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
importlib.import_module("attnrewrite.integrations.accelerate")


def test_trainer_compiles_with_our_backend(tmp_path, monkeypatch):
    monkeypatch.setattr("attnrewrite.compile.inductor.compiler", lambda *_: lookup_backend("eager"))  # for speed
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "tiled")
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (4, 12))]

    def losses(backend):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=50, attn_implementation="eager", **sizes)
        )
        settings = {"max_steps": 2, "logging_steps": 1, "learning_rate": 0.01, "save_strategy": "no", "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path, torch_compile_backend=backend, **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:2]]

    with attnrewrite.record() as report:
        assert losses("attnrewrite") == pytest.approx(losses(None), rel=1e-5)
    assert [site.kernel for site in report.sites] == ["tiled"]


def test_the_other_backends_remain():
    plugin = accelerate.utils.TorchDynamoPlugin
    assert [plugin(backend=name).to_kwargs()["backend"] for name in ("attnrewrite", "inductor")] == [
        "attnrewrite",
        "inductor",
    ]
    with pytest.raises(ValueError, match="not a valid DynamoBackend"):
        plugin(backend="unheard_of")
