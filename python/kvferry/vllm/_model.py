"""Reads vLLM's configuration of the model and its cache."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import vllm
import vllm.distributed
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.kv_cache_interface import MambaSpec, MLAAttentionSpec, MultiComponentSpec

from kvferry._serving import ranks
from kvferry.vllm import _encoding
from kvferry.vllm._layout import (
    Attention,
    Component,
    Group,
    Kind,
    Layer,
    Numbers,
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
# A model's own back end inherits one of those names, and may keep more than rows in a block.
_COMMON_BACKENDS = "vllm.v1.attention.backends."
_FP8_DTYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def check_supported(config: Any) -> None:
    if (size := config.parallel_config.prefill_context_parallel_size) > 1:
        raise ValueError(
            "kvferry supports only decode context parallelism, but prefill_context_parallel_size "
            f"is {size}"
        )


def cached_modules(config: Any) -> list[Any]:
    """This rank's attention and recurrent modules, less those that use another's cache."""
    modules = config.compilation_config.static_forward_context.values()
    return [m for m in modules if isinstance(m, AttentionLayerBase) and not _shares_a_cache(m)]


def has_draft_cache(config: Any) -> bool:
    return any(module.is_draft_layer for module in cached_modules(config))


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
    config: Any, cache_config: Any, tensors: Mapping[str, Tensor], tp_rank: int, converts: bool
) -> dict[int, Group]:
    """The groups that travel and have layers on this rank."""
    specs = {index: _own_specs(config, cache_config, index) for index in group_kinds(cache_config)}
    layers = {
        name: _layer(config, name, spec, tensors[name], converts)
        for own in specs.values()
        for name, spec in own.items()
    }
    if not (has_numbers := _all_have_numbers(layers) or converts):
        layers = {name: _without_numbers(layer) for name, layer in layers.items()}

    parallel = config.parallel_config
    # Neighbours that would hold copies of a head share its tokens out instead.
    cp_size = parallel.decode_context_parallel_size
    rank = Rank(
        tp_rank // cp_size,
        parallel.tensor_parallel_size // cp_size,
        _total_layers(config, tensors),
        tp_rank % cp_size,
        cp_size,
        parallel.cp_kv_cache_interleave_size,
    )
    for name, spec in (item for own in specs.values() for item in own.items()):
        heads = getattr(layers[name], "total_heads", None) or 1
        if cp_size > 1 and not (spec.dcp_sharded and heads <= rank.tp_size):
            raise ValueError(f"kvferry does not know how context parallelism divides {name}")
    # The engine compares the dtypes and scales of layers that have numbers.
    encoding = "" if has_numbers else _encoding_of(config, cache_config, layers, rank)
    return {
        index: Group(
            kind,
            cache_config.kv_cache_groups[index].block_size,
            [layers[name] for name in specs[index]],
            rank,
            encoding,
        )
        for index, kind in group_kinds(cache_config).items()
        if specs[index]
    }


def _module(config: Any, name: str) -> Any:
    return config.compilation_config.static_forward_context[name]


def _shares_a_cache(module: Any) -> bool:
    return bool(module.kv_sharing_target_layer_name)


def _own_specs(config: Any, cache_config: Any, index: int) -> dict[str, Any]:
    specs = cache_config.kv_cache_groups[index].kv_cache_specs
    return {name: s for name, s in specs.items() if not _shares_a_cache(_module(config, name))}


def _all_have_numbers(layers: Mapping[str, Layer]) -> bool:
    """And one dtype, and for each the same scales on every rank. All ranks must call it."""
    own = {name: layer.numbers for name, layer in layers.items() if isinstance(layer, Attention)}
    everyone = ranks.gather(own, vllm.distributed.get_tp_group(), vllm.distributed.get_pp_group())
    numbers = {name: found for some in everyone for name, found in some.items()}
    dtypes = {found and found.dtype for found in numbers.values()}
    alike = all(found == numbers[name] for some in everyone for name, found in some.items())
    return alike and len(dtypes) == 1 and None not in dtypes


def _without_numbers(layer: Layer) -> Layer:
    return dataclasses.replace(layer, numbers=None) if isinstance(layer, Attention) else layer


def _encoding_of(config: Any, cache_config: Any, layers: Mapping[str, Layer], rank: Rank) -> str:
    groups = cache_config.global_kv_cache_groups
    # Of the whole model, so that every stage of a pipeline takes the same branch.
    if not any(_encoding.is_quantized(s) for g in groups for s in g.kv_cache_specs.values()):
        return ""
    quantized = {}
    for name, layer in layers.items():
        if isinstance(layer, Attention) and layer.encoding:
            here = layer.tensor.shape[1]
            first = rank.tp_rank * (layer.total_heads or here * rank.tp_size) // rank.tp_size
            scales = _encoding.scales_of(_module(config, name), range(first, first + here))
            quantized[name] = layer.encoding, scales
    return _encoding.of_whole_model(quantized)


def _total_layers(config: Any, tensors: Mapping[str, Tensor]) -> int:
    in_model = int(config.model_config.get_total_num_hidden_layers())
    with_draft = 1 + max(split_layer_name(name)[0] for name in tensors)
    drafts = with_draft > in_model or has_draft_cache(config)
    if drafts and config.parallel_config.pipeline_parallel_size > 1:
        raise ValueError("kvferry does not support a draft model's layers in a pipeline")
    return max(in_model, with_draft)


def _layer(config: Any, name: str, spec: Any, tensor: Tensor, converts: bool) -> Layer:
    if isinstance(spec, MambaSpec):
        return Recurrent(name, list(_components(spec, tensor)))

    module, parallel = _module(config, name), config.parallel_config
    backend_class = module.get_attn_backend()
    backend = backend_class.get_name()
    plain = (
        spec.kv_quant_mode.name in _ROW_QUANT_MODES
        and spec.tokens_per_state == 1
        and spec.num_head_slots is None
        and spec.state_content_bytes is None
        and backend_class.__module__.startswith(_COMMON_BACKENDS)
    )
    rows = plain and backend in _ROW_BACKENDS
    if isinstance(spec, MLAAttentionSpec) and tensor.shape[1] == 1:
        total_heads = 1
    elif rows or (plain and backend == "CPU_ATTN"):
        total_heads = _total_heads(config, spec.num_kv_heads)
    else:
        total_heads = None
    encoding = _encoding.name_of(config, module) if _encoding.is_quantized(spec) else ""
    numbers = _numbers(module, spec, tensor, encoding) if rows else None
    if converts and encoding and (numbers is None or isinstance(spec, MLAAttentionSpec)):
        raise ValueError(
            f"kvferry cannot convert the {encoding} cache of {name}: convert needs rows of keys "
            "and values, in FP8 with one scale for each"
        )
    return Attention(
        name,
        tensor,
        total_heads,
        tiling=None if rows else _tiling(config, backend, spec),
        encoding=encoding,
        pages_per_block=spec.num_states // tensor.shape[2],
        # A draft layer runs several times in a step, and micro-batches each have a part of it.
        written_by_attention=rows and not (module.is_draft_layer or parallel.use_ubatching),
        numbers=numbers,
    )


def _numbers(module: Any, spec: Any, tensor: Tensor, encoding: str) -> Numbers | None:
    is_mla = isinstance(spec, MLAAttentionSpec)
    labels = ["latent"] if is_mla else ["k", "v"]
    if tensor.shape[-1] != len(labels) * spec.head_size:
        return None
    if not encoding:
        return Numbers(tensor.dtype, dict.fromkeys(labels))
    tensors = module._k_scale, module._v_scale
    scales = {label: t.unique().tolist() for label, t in zip(labels, tensors, strict=False)}
    if encoding not in _FP8_DTYPES or any(len(values) > 1 for values in scales.values()):
        return None
    return Numbers(_FP8_DTYPES[encoding], {label: values[0] for label, values in scales.items()})


def _components(spec: Any, page: Tensor) -> Iterator[Component]:
    """Only the layer knows how its states are divided among the ranks. Unless it says, none is."""
    states = zip(
        spec.components.items(), spec.split(page).values(), spec.shapes, spec.dtypes, strict=True
    )
    for (name, state), view, shape, dtype in states:
        if not spec.component_specs:
            # States of one size may differ in their shapes.
            name = f"whole state {name} of {tuple(shape)}"
        for label, leaf, tensor in _leaves(name, state, view):
            max_shards = 1 if spec.tp_replicated else leaf.max_tp_shards
            yield Component(label, tensor.view(dtype), max_shards)


def _leaves(name: str, spec: Any, view: Tensor) -> Iterator[tuple[str, Any, Tensor]]:
    if isinstance(spec, MultiComponentSpec):
        for part, part_view in spec.split(view).items():
            yield from _leaves(f"{name}/{part}", spec.components[part], part_view)
    else:
        yield name, spec, view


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
