"""Reads vLLM's configuration of the model and its cache."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import vllm
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec

from kvferry.vllm._layout import (
    Attention,
    Group,
    Kind,
    Layer,
    Rank,
    Recurrent,
    Tensor,
    split_layer_name,
)

# By the exact class of a group's manager. Subclasses allocate by other rules.
_KINDS = {
    "FullAttentionManager": Kind.FULL,
    "SlidingWindowManager": Kind.WINDOW,
    "ChunkedLocalAttentionManager": Kind.WINDOW,
    "MambaManager": Kind.STATE,
}

# A tensor's shape does not show whether its back end uses it as that shape says. These do.
_ROW_BACKENDS = {
    *("FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION", "TRITON_ATTN"),
    *("CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"),
}
_ROW_QUANT_MODES = {"NONE", "FP8_PER_TENSOR"}

_CONV_PROJECTIONS = {"MAMBA2": "xbc", "GDN_ATTN": "qkx"}


def check_supported(config: Any) -> None:
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if (size := getattr(config.parallel_config, name)) > 1:
            raise ValueError(f"kvferry does not support context parallelism, but {name} is {size}")


def model_tag(config: Any) -> str:
    """Names the weights, and the options that change what they compute."""
    model = config.model_config
    tag = str(model.model)
    # Offline, vLLM replaces the name with a path in Hugging Face's cache.
    if cached := re.search(r"/models--([^/]+)/snapshots/([0-9a-f]+)/?$", tag):
        tag = f"{cached[1].replace('--', '/')}@{cached[2]}"
    elif revision := getattr(model.revision, "resolved", model.revision):
        tag += f"@{revision}"
    if model.quantization:
        tag += f" {model.quantization}"
    if model.hf_overrides and isinstance(model.hf_overrides, dict):
        overrides = json.dumps(model.hf_overrides, sort_keys=True, default=str)
        tag += f" overrides:{hashlib.sha256(overrides.encode()).hexdigest()[:12]}"
    return tag


def tokens_left_to_decode(config: Any) -> int:
    """The decode side computes the last token for its logits, and more for some draft models."""
    return max(1, int(config.num_prefill_lookahead_tokens) - 1)


def group_kinds(cache_config: Any) -> dict[int, Kind]:
    """Of the groups that travel, by their place in a block table."""
    kinds = {}
    for index in cache_config.transfer_group_ids:
        rule = cache_config.kv_cache_groups[index].manager_cls.__name__
        if rule not in _KINDS:
            raise ValueError(f"kvferry does not support cache groups of the kind {rule}")
        kinds[index] = _KINDS[rule]
    return kinds


def read_groups(
    config: Any, cache_config: Any, tensors: Mapping[str, Tensor], tp_rank: int
) -> dict[int, Group]:
    """The groups that travel and have layers on this rank."""
    rank = Rank(
        tp_rank, config.parallel_config.tensor_parallel_size, _total_layers(config, tensors)
    )
    groups = {}
    for index, kind in group_kinds(cache_config).items():
        specs = cache_config.kv_cache_groups[index].kv_cache_specs
        if layers := [_layer(config, name, spec, tensors[name]) for name, spec in specs.items()]:
            groups[index] = Group(kind, next(iter(specs.values())).block_size, layers, rank)
    return groups


def _total_layers(config: Any, tensors: Mapping[str, Tensor]) -> int:
    in_model = int(config.model_config.get_total_num_hidden_layers())
    with_draft = 1 + max(split_layer_name(name)[0] for name in tensors)
    if with_draft > in_model and config.parallel_config.pipeline_parallel_size > 1:
        raise ValueError("kvferry does not support a draft model's layers in a pipeline")
    return max(in_model, with_draft)


def _layer(config: Any, name: str, spec: Any, tensor: Tensor) -> Layer:
    if isinstance(spec, MambaSpec):
        usual = [len(shape) for shape in spec.shapes] == [2, 3]
        return Recurrent(
            name,
            tensor,
            spec.shapes,
            spec.dtypes,
            alignment_bytes=getattr(spec, "state_alignment", 1),
            replicated=spec.tp_replicated,
            projections=_CONV_PROJECTIONS.get(spec.mamba_type.name) if usual else None,
            channels_first=is_conv_state_dim_first(),
        )

    backend = config.compilation_config.static_forward_context[name].get_attn_backend().get_name()
    plain = (
        spec.kv_quant_mode.name in _ROW_QUANT_MODES
        and spec.tokens_per_state == 1
        and spec.num_head_slots is None
        and spec.state_content_bytes is None
    )
    rows = plain and backend in _ROW_BACKENDS
    if isinstance(spec, MLAAttentionSpec) and tensor.shape[1] == 1:
        total_heads = 1
    elif rows or (plain and backend == "CPU_ATTN"):
        total_heads = _total_heads(config, spec.num_kv_heads)
    else:
        total_heads = None
    cache_dtype = config.cache_config.cache_dtype
    encoding = {"fp8": "fp8_e4m3"}.get(cache_dtype, cache_dtype)
    return Attention(
        name,
        tensor,
        total_heads,
        tiling=None if rows else _tiling(config, backend, spec),
        encoding="" if plain and tensor.element_size() > 1 else encoding,
        pages_per_block=spec.num_states // tensor.shape[2],
    )


def _total_heads(config: Any, heads_here: int) -> int:
    tp_size = int(config.parallel_config.tensor_parallel_size)
    if heads_here > 1:
        return heads_here * tp_size
    # Ranks may be replicas. Where layers differ, too high a count at worst refuses a peer with
    # another TP size, whereas too low a one would take different heads for copies.
    models = [config.model_config, getattr(config.speculative_config, "draft_model_config", None)]
    return min(tp_size, max(int(m.get_total_num_kv_heads()) for m in models if m is not None))


def _tiling(config: Any, backend: str, spec: Any) -> str:
    if backend == "CPU_ATTN":
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        # The tiles depend on the instruction set that the processor offers.
        isa = _get_attn_isa(
            config.model_config.dtype,
            spec.block_size,
            spec.head_size,
            config.cache_config.cache_dtype,
        )
        backend += f"/{isa}"
    return f"{backend} of vLLM {vllm.__version__}"
