"""Reads what SGLang's pools do not say of themselves from the model that writes to them."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.mamba_utils import Mamba2StateShape
from sglang.srt.layers.radix_attention import RadixAttention

_KV_HEADS = re.compile(r"key_value_heads|kv_heads")


@dataclasses.dataclass(frozen=True)
class Model:
    layers: int
    most_kv_heads: int
    """Of any layer, in the whole model."""
    scales: Mapping[int, tuple[float, float]] = dataclasses.field(default_factory=dict)
    """Of the keys and the values, by layer. A layer that is not here has ones."""
    attention_backend: str = ""
    conv_sections: tuple[int, ...] | None = None
    """The channels of a convolution's state, in runs that are each divided among the ranks."""

    @classmethod
    def of(cls, runner: Any) -> "Model":
        config = runner.model_config
        # Layers of one kind may have a count of their own, under a name that the model chose.
        heads = [
            count
            for name, count in config.hf_text_config.to_dict().items()
            if _KV_HEADS.search(name) and isinstance(count, int)
        ]
        scales = {
            module.layer_id: (float(module.k_scale), float(module.v_scale))
            for module in runner.model.modules()
            if isinstance(module, RadixAttention) and module.k_scale is not None
        }
        backends = {runner.prefill_attention_backend_str, runner.decode_attention_backend_str}
        recurrent = mambaish_config(config)
        return cls(
            config.num_hidden_layers,
            max([config.get_total_num_kv_heads(), *heads]),
            scales,
            "+".join(sorted(map(str, backends))),
            conv_sections(recurrent.mamba2_cache_params.shape) if recurrent else None,
        )


def conv_sections(shape: Any) -> tuple[int, ...] | None:
    if sections := getattr(shape, "conv_shard_groups", None):
        return tuple(sections)
    if type(shape) is not Mamba2StateShape:
        return None
    # Mamba's x, B and C.
    group = (shape.conv_dim - shape.intermediate_size) // 2
    return tuple(size for size in (shape.intermediate_size, group, group) if size)
