"""Builds a model of transformers, timm or diffusers from its configuration alone, and knows its usual inputs.

A report does not depend on weights, so none are fetched or unpickled. No code from the model's folder is run.
"""

from __future__ import annotations

import importlib
import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ..offline.archive.container import first_line
from .configuring import check_settings, configured
from .failure import Failure
from .requests import Input, Request

Built = tuple[nn.Module, list[Input]]
TOKENS, PROMPT_TOKENS = 512, 77
DENOISERS = "transformer", "unet"  # the part of a pipeline that takes its time


def build(source: str, request: Request) -> Built:
    config = _configuration(source)
    if "_class_name" in config:
        model, usual = _of_diffusers(config, request.settings)
    elif "architecture" in config:
        model, usual = _of_timm(config, request.settings)
    elif "model_type" in config:
        model, usual = _of_transformers(config, request.settings)
    else:
        raise Failure(f"{source} is no model of transformers, timm or diffusers; name its constructor as module:name")
    if not request.inputs and not usual:
        takes = ", ".join(inspect.signature(model.forward).parameters)
        raise Failure(f"{source} does not say what inputs it takes; give --input NAME=SHAPE, from: {takes}")
    return model, _completed(model, request.inputs, usual)


def _completed(model: nn.Module, given: list[Input], usual: list[Input]) -> list[Input]:
    """Adds the usual inputs that are missing, with the batch size of the others."""
    in_order = iter(inspect.signature(model.forward).parameters)
    names = {x.name or next(in_order, None) for x in given}
    if not given or not usual:
        return given or usual
    if usual[0].name not in names:  # such as `inputs_embeds`, in place of `input_ids`
        return given
    return given + [x._replace(shape=(given[0].shape[0], *x.shape[1:])) for x in usual if x.name not in names]


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise Failure(f"this model needs {error.name}, which is missing; pip install {name}") from error


def _configuration(source: str) -> dict[str, Any]:
    if (config := _read(source, "config.json")) is None:
        parts = _read(source, "model_index.json") or {}
        config = next((_read(source, f"{x}/config.json") for x in DENOISERS if x in parts), None)
    if config is None:
        raise Failure(f"{source} has no config.json, nor a pipeline's transformer or unet; name a model's folder")
    return config


def _read(source: str, name: str) -> dict[str, Any] | None:
    path = Path(source, name) if Path(source).is_dir() else _download(source, name)
    if path is None or not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise Failure(f"{name} of {source} is no JSON ({error}); save or fetch the model again") from error
    if not isinstance(content, dict):
        raise Failure(f"{name} of {source} is no JSON object; save or fetch the model again")
    return content


def _download(source: str, name: str) -> Path | None:
    try:
        hub, errors = (importlib.import_module(x) for x in ("huggingface_hub", "huggingface_hub.errors"))
    except ModuleNotFoundError as error:
        raise Failure(f"{source} does not exist; check the path, or for a model id install its library") from error
    try:
        return Path(hub.hf_hub_download(source, name))
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        raise Failure(
            f"{source} does not exist here, and the Hugging Face Hub did not give it ({first_line(error)}); "
            "check the name and your access"
        ) from error


def register_our_attention(settings: dict[str, Any]) -> None:
    """Only if the settings ask for it, as it needs transformers."""
    if settings.get("attn_implementation") == "attnrewrite":
        _library("transformers")
        importlib.import_module("..integrations.transformers", __package__)


def _of_transformers(stored: dict[str, Any], settings: dict[str, Any]) -> Built:
    transformers, kind = _library("transformers"), stored["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise Failure(
            f"transformers {transformers.__version__} has no model of type {kind}; "
            "upgrade it, or name a constructor as module:name"
        )
    fields = {name: value for name, value in settings.items() if name != "attn_implementation"}
    config = configured(transformers.CONFIG_MAPPING[kind], stored, fields)
    model = transformers.AutoModel.from_config(
        config, attn_implementation=settings.get("attn_implementation"), dtype="float32", trust_remote_code=False
    )
    takes, usual = inspect.signature(model.forward).parameters, []
    text, vision = config.get_text_config(), getattr(config, "vision_config", None) or config
    length = min(TOKENS, max(getattr(text, "max_position_embeddings", None) or 0, 0) or TOKENS)
    if "input_ids" in takes:
        usual.append(Input("input_ids", (1, length)))
    size = getattr(vision, "image_size", None)
    needs_image_tokens = hasattr(config, "image_token_id")
    if "pixel_values" in takes and size and not needs_image_tokens:
        usual.append(Input("pixel_values", (1, getattr(vision, "num_channels", 3), *_pair(size))))
    if "input_features" in takes and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        usual.append(Input("input_features", (1, config.num_mel_bins, 2 * config.max_source_positions)))
    if "input_values" in takes and hasattr(config, "conv_stride"):
        usual.append(Input("input_values", (1, 160_000)))
    if usual and "decoder_input_ids" in takes:
        usual.append(Input("decoder_input_ids", (1, min(length, getattr(config, "max_target_positions", length)))))
    return model, usual


def _of_timm(config: dict[str, Any], settings: dict[str, Any]) -> Built:
    timm, name = _library("timm"), config["architecture"]
    if name not in timm.list_models():  # `create_model` would also follow an address
        raise Failure(f"timm {timm.__version__} has no architecture {name}; upgrade it")
    model = timm.create_model(name, **config.get("model_args", {}) | settings)
    channels, *size = config.get("pretrained_cfg", config).get("input_size") or model.pretrained_cfg["input_size"]
    shape = 1, settings.get("in_chans", channels), *_pair(settings.get("img_size", size))
    return model, [Input(next(iter(inspect.signature(model.forward).parameters)), shape)]


def _of_diffusers(config: dict[str, Any], settings: dict[str, Any]) -> Built:
    diffusers, name = _library("diffusers"), config["_class_name"]
    kind: Any = getattr(diffusers, str(name), None)
    if not isinstance(kind, type) or not issubclass(kind, diffusers.ModelMixin):
        raise Failure(f"diffusers {diffusers.__version__} has no model {name}; upgrade it, or name a model's folder")
    check_settings(settings, list(inspect.signature(kind).parameters))
    model = kind.from_config(config, **settings)  # type: ignore[attr-defined]
    takes, config = inspect.signature(model.forward).parameters, model.config
    if not config.get("sample_size") or not config.get("in_channels"):
        return model, []
    usual = [Input(next(iter(takes)), (1, config["in_channels"], *_pair(config["sample_size"])))]
    usual += [Input(x, (1,)) for x in ("timestep",) if x in takes]
    width = config.get("caption_channels") or config.get("joint_attention_dim") or config.get("cross_attention_dim")
    if "encoder_hidden_states" in takes and isinstance(width, int):
        usual.append(Input("encoder_hidden_states", (1, PROMPT_TOKENS, width)))
    if "pooled_projections" in takes and config.get("pooled_projection_dim"):
        usual.append(Input("pooled_projections", (1, config["pooled_projection_dim"])))
    if "class_labels" in takes and (config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero"):
        usual.append(Input("class_labels", (1,)))
    return model, usual


def _pair(size: int | Sequence[int]) -> tuple[int, ...]:
    return (size, size) if isinstance(size, int) else tuple(size)
