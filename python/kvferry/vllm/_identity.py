"""The model tag: all in a server's configuration that decides what its cache holds.

The tag is `ingredient=value` words, so that a mismatch shows which of them differs. It holds no
path, and nothing that depends on the rank or on the parallel sizes.
"""

import contextlib
import glob
import os
import pathlib
import socket
from typing import Any

import torch
import vllm.distributed
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader_cls
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.transformers_utils.config import iter_rope_parameters
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from kvferry.vllm import _fingerprint, _model, _ranks

_ADVICE = (
    "set model in kv_connector_extra_config to a name for the weights, and see to it that servers "
    "with one name hold the same weights"
)
# Beside vLLM's default loader, these read the safetensors files in the model's folder.
_FOLDER_LOADERS = {"runai_streamer", "runai_streamer_sharded", "sharded_state"}
_HOW_IT_WAS_SAVED = {"_name_or_path", "transformers_version"}
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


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
    ingredients |= {
        "longrope": _long_rope(model),
        "media": _media(model),
        "draft": _draft(config, named=name is not None),
    }
    return " ".join(f"{key}={value}" for key, value in ingredients.items() if value)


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
    fingerprint = _of_files(paths)
    # A hub's files are fetched after the start, and never change.
    if os.path.isdir(source):
        _check_unchanged(paths, since_ns=int(config.instance_id.partition("_")[0]))
    return fingerprint


def _check_unchanged(paths: list[str], since_ns: int) -> None:
    """vLLM loads the weights before it makes a connector. `instance_id` is when it started."""
    for path in map(pathlib.Path, paths):
        links = [link for link in (path, *path.parents) if link.is_symlink()]
        if any(entry.lstat().st_ctime_ns > since_ns for entry in (path.resolve(), *links)):
            raise ValueError(
                f"{path} has changed since this server started, so kvferry cannot tell which "
                f"weights it has loaded; start it again, or {_ADVICE}"
            )


def _of_files(paths: list[str]) -> str:
    """The ranks that see the same files each read a share of them."""
    group = vllm.distributed.get_tp_group()
    here = socket.gethostname(), sorted(paths)
    alike = [rank for rank, there in enumerate(_ranks.gather(here, group)) if there == here]
    share = alike.index(vllm.distributed.get_tensor_model_parallel_rank())
    shares = _ranks.gather(_fingerprint.of_pieces(paths, share, len(alike)), group)
    return _fingerprint.of_value(sorted(digest for rank in alike for digest in shares[rank]))


def _config_file(model: Any) -> str:
    """Not `hf_config`, which vLLM and the model's code adjust to the rank and the machine."""
    source = model.hf_config_path or model.model
    for name in ("config.json", "params.json"):
        if fields := get_hf_file_to_dict(name, source, model.revision):
            return _of_config(fields)
    return _of_config(model.hf_config.to_dict())


def _of_config(fields: dict[str, Any]) -> str:
    return _fingerprint.of_value({k: v for k, v in fields.items() if k not in _HOW_IT_WAS_SAVED})


def _overrides(model: Any) -> str:
    if callable(model.hf_overrides):
        return _of_config(model.hf_config.to_dict())
    return _fingerprint.of_value(model.hf_overrides) if model.hf_overrides else ""


def _quantization(model: Any) -> str:
    if model.quantization_config is None:
        return str(model.quantization or "")
    return f"{model.quantization}/{_fingerprint.of_value(model.quantization_config)}"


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
        name: _of_config(fields)
        for name in _PROCESSOR_FILES
        if (fields := get_hf_file_to_dict(name, model.model, model.revision))
    }
    options = [files, processor, media.media_io_kwargs, pruning or None]
    return _fingerprint.of_value(options) if any(options) else ""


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
    return f"{speculative.method}/{_fingerprint.of_value(ingredients)}"
