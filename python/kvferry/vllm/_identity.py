"""Reads the ingredients of the model tag from vLLM."""

import contextlib
import glob
import os
from typing import Any

import torch
import vllm.distributed
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader_cls
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.transformers_utils.config import iter_rope_parameters
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from kvferry._serving import fingerprint, tag
from kvferry.vllm import _model
from kvferry.vllm._settings import SOURCE

_ADVICE = tag.advice(SOURCE)
# Beside vLLM's default loader, these read the safetensors files in the model's folder.
_FOLDER_LOADERS = {"runai_streamer", "runai_streamer_sharded", "sharded_state"}


def model_tag(config: Any, name: str | None) -> str:
    """`name` is the operator's for the weights, their configuration and their quantization.

    All ranks must call it.
    """
    model = config.model_config
    if name is not None:
        ingredients = {"name": name}
    else:
        ingredients = {
            "weights": _weights(config, model, config.load_config),
            "config": _config_file(model),
            "overrides": _overrides(model),
            "quantization": _quantization(model),
        }
    # vLLM keeps each one that a model of this process has made.
    rotaries = rotary_embedding._ROPE_DICT.values()
    ingredients |= {
        "rotary": tag.of_rotary(rotaries, vllm.distributed.get_pp_group()),
        "longrope": _long_rope(model),
        "media": _media(model),
        "draft": _draft(config, named=name is not None),
    }
    return tag.join(ingredients)


def forbid_weight_updates(config: Any) -> None:
    """The tag would go on naming the old weights: vLLM tells a connector of no update."""
    if config.weight_transfer_config is not None:
        raise ValueError(
            "kvferry cannot tell which weights a server with --weight-transfer-config holds; "
            f"{_ADVICE}"
        )
    for module in _model.cached_modules(config):
        if isinstance(module, torch.nn.Module):
            module.add_module("kvferry_reload_refusal", _ReloadRefusal())


class _ReloadRefusal(torch.nn.Module, WeightReloadValidator):
    """vLLM asks each module of the model before it reloads any weight."""

    def validate_weight_reload(self) -> None:
        raise ValueError(f"kvferry could not tell which weights a reload brings; {_ADVICE}")


def _weights(config: Any, model: Any, load_config: Any) -> str:
    load_format = load_config.load_format
    if load_format == "dummy":
        return "dummy"
    source = model.model_weights or model.model
    paths = []
    if load_format in _FOLDER_LOADERS:
        paths = glob.glob(os.path.join(glob.escape(source), "*.safetensors"))
    elif issubclass(get_model_loader_cls(load_config), DefaultModelLoader):
        # A folder may hold several checkpoints. This is the loader's own choice among them.
        loader = get_model_loader_cls(load_config)(load_config)
        with contextlib.suppress(RuntimeError):  # it found none
            paths = loader._prepare_weights(model.model, None, model.revision, True, None)[1]
    if not paths:
        raise ValueError(
            f"kvferry finds no files that identify the weights of {source!r}, whose load format is "
            f"{load_format}; {_ADVICE}"
        )
    group, rank = vllm.distributed.get_tp_group(), vllm.distributed.get_tensor_model_parallel_rank()
    weights = tag.of_weights(paths, group, rank)
    # A hub's files are fetched after the start, and never change.
    if os.path.isdir(source):
        started_ns = int(config.instance_id.partition("_")[0])
        tag.check_unchanged(paths, started_ns, SOURCE)
    return weights


def _config_file(model: Any) -> str:
    """Not `hf_config`, which vLLM and the model's code adjust to the rank and the machine."""
    source = model.hf_config_path or model.model
    for name in ("config.json", "params.json"):
        if fields := get_hf_file_to_dict(name, source, model.revision):
            return tag.of_config(fields)
    return tag.of_config(model.hf_config.to_dict())


def _overrides(model: Any) -> str:
    if callable(model.hf_overrides):
        return tag.of_config(model.hf_config.to_dict())
    return fingerprint.of_value(model.hf_overrides) if model.hf_overrides else ""


def _quantization(model: Any) -> str:
    if model.quantization_config is None:
        return str(model.quantization or "")
    return f"{model.quantization}/{fingerprint.of_value(model.quantization_config)}"


def _long_rope(model: Any) -> str:
    """LongRoPE rotates every key by one of two sets of factors, which --max-model-len chooses."""
    limits = [
        rope["original_max_position_embeddings"]
        for rope in iter_rope_parameters(model.hf_text_config)
        if rope.get("rope_type") == "longrope"
    ]
    length = model.max_model_len
    if limits and model.original_max_model_len == -1:
        # vLLM has since fitted the length to its memory, but chose the factors before that.
        length = model.get_and_verify_max_len(-1)
    return ",".join(f"max-model-len{'>' if length > limit else '<='}{limit}" for limit in limits)


def _media(model: Any) -> str:
    """The files and options that decide what the model is given of an image, video or sound."""
    if (media := model.multimodal_config) is None:
        return ""
    pruning = media.video_pruning_rate and (media.video_pruning_rate, media.video_pruning_method)
    processor = {k: v for k, v in (media.mm_processor_kwargs or {}).items() if k != "device"}
    files = {
        name: tag.of_config(fields)
        for name in tag.PROCESSOR_FILES
        if (fields := get_hf_file_to_dict(name, model.model, model.revision))
    }
    options = [files, processor, media.media_io_kwargs, pruning or None]
    return fingerprint.of_value(options) if any(options) else ""


def _draft(config: Any, named: bool) -> str:
    if not _model.has_draft_cache(config):
        return ""
    speculative = config.speculative_config
    draft = speculative.draft_model_config
    try:
        weights = _weights(config, draft, get_draft_load_config(config))
    except ValueError:
        if not named:
            raise
        weights = ""
    ingredients = [weights, _config_file(draft), _quantization(draft), _long_rope(draft)]
    return f"{speculative.method}/{fingerprint.of_value(ingredients)}"
