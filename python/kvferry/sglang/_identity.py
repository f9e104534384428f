"""Reads the ingredients of the model tag from SGLang."""

import contextlib
import json
import os
from typing import Any

import psutil
from sglang.srt import runtime_context as context
from sglang.srt.model_loader.loader import DefaultModelLoader, DummyModelLoader
from transformers.utils import cached_file

from kvferry._serving import fingerprint, ranks, tag
from kvferry.sglang._settings import SOURCE


def model_tag(runner: Any, draft_runner: Any, name: str | None) -> str:
    """`name` is the operator's for the weights, their configuration and their quantization.

    All ranks must call it. Only the last stage of a pipeline has a `draft_runner`.
    """
    stages = context.get_parallel().pp_group
    draft = ""
    if draft_runner is not None:
        checkpoint = _checkpoint(draft_runner) if name is None else {}
        draft = f"{context.get_spec().speculative_algorithm}/{fingerprint.of_value(checkpoint)}"
    ingredients = _checkpoint(runner) if name is None else {"name": name}
    return tag.join(
        ingredients
        | {
            "rotary": tag.of_rotary(runner.model.modules(), stages),
            "media": _media(runner.model_config),
            "draft": ranks.gather(draft, stages)[-1],
        }
    )


def _checkpoint(runner: Any) -> dict[str, str]:
    model = runner.model_config
    overrides = json.loads(context.get_model().json_model_override_args or "{}")
    # Not `hf_config`, which SGLang and the model's code adjust to the rank and the machine.
    fields = _file(model, "config.json") or _file(model, "params.json") or model.hf_config.to_dict()
    return {
        "weights": _weights(runner),
        "config": tag.of_config(fields),
        "overrides": fingerprint.of_value(overrides) if overrides else "",
        "quantization": str(model.quantization or ""),
    }


def _weights(runner: Any) -> str:
    loader, model = runner.loader, runner.model_config
    if isinstance(loader, DummyModelLoader):
        return "dummy/sglang"
    if not isinstance(loader, DefaultModelLoader):
        raise ValueError(
            f"kvferry finds no files that identify the weights of {model.model_path!r}, which "
            f"{type(loader).__name__} has loaded; {tag.advice(SOURCE)}"
        )
    # The whole checkpoint, of which a stage of a pipeline or a draft model has read only a part.
    source = DefaultModelLoader.Source.init_new(model, runner.model)
    _, paths, _ = loader._prepare_weights(
        source.model_or_path,
        source.revision,
        source.fall_back_to_pt,
        source.allow_patterns_overrides,
        source.safetensors_index_file,
        verify_checksum=False,
    )
    group = context.get_parallel().tp_group
    weights = tag.of_weights(paths, group, group.rank_in_group)
    # A hub's files are fetched after the start, and never change.
    if os.path.isdir(model.model_path):
        tag.check_unchanged(paths, int(psutil.Process().create_time() * 1e9), SOURCE)
    return weights


def _file(model: Any, name: str) -> dict[str, Any] | None:
    with contextlib.suppress(OSError):
        path = cached_file(model.model_path, name, revision=model.revision, local_files_only=True)
        with open(path) as file:
            return dict(json.load(file))
    return None


def _media(model: Any) -> str:
    """The files and options that decide what the model is given of an image, video or sound."""
    if not model.is_multimodal:
        return ""
    files = {name: tag.of_config(_file(model, name) or {}) for name in tag.PROCESSOR_FILES}
    return fingerprint.of_value([files, context.get_mm().mm_process_config])
