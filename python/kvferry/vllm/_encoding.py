"""Says what the bytes of a quantized cache mean, in the same words on every rank."""

from typing import Any

import vllm.distributed
from vllm.v1.kv_cache_interface import AttentionSpec

from kvferry._serving import fingerprint, ranks


def is_quantized(spec: Any) -> bool:
    return isinstance(spec, AttentionSpec) and (
        spec.kv_quant_mode.name != "NONE" or spec.dtype.itemsize == 1
    )


def name_of(config: Any, module: Any) -> str:
    name = str(getattr(module, "kv_cache_dtype", config.cache_config.cache_dtype))
    return {"fp8": "fp8_e4m3"}.get(name, name)


def scales_of(module: Any, heads: range) -> set[tuple[str, int, float]]:
    """The layer's static scales, for each of this rank's `heads` by its number in the model."""
    scales = set()
    for name in ("_k_scale", "_v_scale"):
        if (tensor := getattr(module, name, None)) is not None:
            values = tensor.flatten().tolist()
            if len(values) == 1:
                values *= len(heads)
            scales |= {(name, heads.start + index, value) for index, value in enumerate(values)}
    return scales


def of_whole_model(layers: dict[str, tuple[str, set[tuple[str, int, float]]]]) -> str:
    """Takes the encoding and the scales of this rank's quantized layers. All ranks must call it."""
    names = {name for name, _ in layers.values()}
    facts = {(layer, name, *scale) for layer, (name, scales) in layers.items() for scale in scales}
    groups = vllm.distributed.get_tp_group(), vllm.distributed.get_pp_group()
    gathered = ranks.gather((names, facts), *groups)
    names, facts = (set().union(*sets) for sets in zip(*gathered, strict=True))
    return f"{' and '.join(sorted(names))} with scales {fingerprint.of_value(sorted(facts))}"
