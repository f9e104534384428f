"""Servers that differ in layout, parallelism or dtype agree, or say why they cannot.

The toy model checks the cache, as in test_connector.py.
"""

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.model_executor.layers.mamba import mamba_utils

import toy_model
from engine import PROMPT, Shape, decode, hand_over, new_config, overlap, prefill, received_bytes

TILED = {"model": "tiled", "backend": "CPU_ATTN", "layout": "LBHNC"}
UNKNOWN = {"backend": "SOME_NEW_BACKEND"}
# As DASHAttentionBackend, which keeps summaries of a block in it under the name TRITON_ATTN.
A_MODELS_OWN = {"backend_module": "vllm.model_executor.layers.toy"}
FP8 = {"cache_dtype": "fp8", "scales": {0: 0.5, 3: [1, 2, 3, 4]}}
SCALED_FP8 = {"cache_dtype": "fp8", "scales": {0: 0.5, 3: 3.0}, "value_scale": 0.75}
CONVERTS = {"extra": {"convert": True}}


@pytest.mark.parametrize(
    ("both", "prefill_side", "decode_side"),
    [
        ({}, {"tp": 2}, {"tp": 4}),
        ({}, {"tp": 4}, {}),
        ({}, {"tp": 8}, {"tp": 2}),
        ({}, {}, {"tp": 8}),
        ({}, {"tp": 2, "pp": 2}, {}),
        ({}, {"pp": 4}, {"tp": 2, "pp": 2}),
        ({}, {"layout": "LBHNC"}, {"layout": "BLNHC", "block_size": 32}),
        ({}, {"layout": "LHBNC"}, {"layout": "BHLNC", "backend": "FLASHINFER"}),
        ({}, {"layout": "BLHNC"}, {"block_size": 64, "kernel_block_size": 16}),
        ({"model": "mla", "backend": "FLASHMLA"}, {"tp": 4}, {"tp": 2, "block_size": 64}),
        ({"model": "mla", **UNKNOWN}, {"tp": 2}, {"tp": 4}),
        ({"model": "window"}, {"tp": 2, "block_size": 32}, {"tp": 4}),
        ({"model": "window"}, {"pp": 4}, {}),
        ({"model": "mamba"}, {"tp": 2}, {"tp": 4}),
        ({"model": "mamba"}, {"tp": 4, "prefix_caching": False}, {}),
        ({"model": "one-group mamba"}, {"tp": 2}, {}),
        ({"model": "one-group mamba"}, {}, {"tp": 2}),
        ({"model": "qkv mamba"}, {"tp": 2}, {"tp": 4}),
        ({"model": "vkq mamba"}, {"tp": 2}, {}),
        ({"model": "undeclared vkq mamba", "tp": 2}, {"pp": 2}, {}),
        ({"model": "int8 mamba"}, {}, {}),
        ({}, {**FP8, "tp": 2, "pp": 2}, {**FP8, "cache_dtype": "fp8_e4m3", "block_size": 32}),
        (FP8, {"tp": 8}, {"pp": 4}),
        ({}, {}, {"tp": 8, "dcp": 2}),
        ({}, {"tp": 8, "dcp": 2, "interleave": 16}, {"tp": 2, "pp": 2}),
        (FP8, {"tp": 8, "dcp": 2, "interleave": 4}, {"tp": 8, "dcp": 2}),
        ({"model": "mla", "backend": "FLASHMLA", "tp": 4}, {"dcp": 2}, {"dcp": 4, "interleave": 2}),
        ({}, {"tp": 2}, {**SCALED_FP8, **CONVERTS}),
        (CONVERTS, {}, {**SCALED_FP8, "cache_dtype": "fp8_e5m2", "pp": 2, "block_size": 32}),
        (CONVERTS, SCALED_FP8, {**SCALED_FP8, "tp": 4}),
        ({**CONVERTS, "model": "window"}, {}, SCALED_FP8),
        (TILED, {"tp": 4}, {"tp": 2}),
        ({**UNKNOWN, "tp": 2}, {}, {}),
        ({**UNKNOWN, "block_size": 64, "kernel_block_size": 16}, {}, {}),
    ],
    ids=str,
)
def test_unlike_servers_agree(start, both, prefill_side, decode_side):
    p, d = start("kv_producer", **both, **prefill_side), start("kv_consumer", **both, **decode_side)
    assert hand_over(p, d) == 1
    assert overlap(p, d, PROMPT[::-1], name=2) == 1


@pytest.mark.parametrize(
    ("prefill_side", "decode_side", "cause"),
    [
        (TILED, {**TILED, "block_size": 32}, "blocks of 32 tokens"),
        (TILED, {}, "CPU_ATTN/vec16"),
        ({**UNKNOWN, "layout": "LBHNC"}, {**UNKNOWN, "layout": "LBHNC", "tp": 2}, "in 2 shards"),
        (UNKNOWN, {**UNKNOWN, "layout": "LBHNC"}, "N16H4C16"),
        (A_MODELS_OWN, {**A_MODELS_OWN, "block_size": 32}, "blocks of 32 tokens"),
        ({"model": "window"}, {}, "groups differs"),
        ({"model": "window"}, {"model": "window", "block_size": 128}, "gave no slot"),
        ({"model": "undeclared vkq mamba", "tp": 2}, {"model": "undeclared vkq mamba"}, "whole"),
        (FP8, {**FP8, "cache_dtype": "fp8_e5m2"}, "fp8_e5m2"),
        (FP8, {**FP8, "scales": {**FP8["scales"], 0: 0.25}}, "scales"),
        ({**FP8, "tp": 2}, {**FP8, "pp": 2, "scales": {0: 0.5, 3: [1, 2, 4, 3]}}, "scales"),
        ({}, SCALED_FP8, "float8_e4m3fn"),
        (SCALED_FP8, {**SCALED_FP8, "value_scale": 2.0}, "scale differs"),
        ({"extra": {"model": "other weights"}}, {}, "model differs"),
    ],
    ids=str,
)
def test_what_cannot_be_matched_fails_with_its_cause(start, log, prefill_side, decode_side, cause):
    p, d = start("kv_producer", **prefill_side), start("kv_consumer", **decode_side)
    assert hand_over(p, d) is None
    assert cause in log.text


@pytest.fixture
def channels_first(monkeypatch):
    """Call it to have convolution states transposed from then on."""
    return lambda: monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: "DS")


@pytest.mark.parametrize("model", ["mamba", "one-group mamba", "vkq mamba"])
def test_a_convolution_state_may_have_its_channels_first(start, channels_first, model):
    channels_first()
    assert (
        hand_over(start("kv_producer", model=model, tp=2), start("kv_consumer", model=model)) == 1
    )


@pytest.mark.parametrize("model", ["mamba", "undeclared vkq mamba"])
def test_a_convolution_state_is_not_taken_for_its_transpose(start, log, channels_first, model):
    p = start("kv_producer", model=model)
    params = prefill(p)
    channels_first()
    assert decode(p, start("kv_consumer", model=model), params) is None
    assert "parts differs" in log.text


def test_a_cache_that_layers_share_travels_once(start):
    p, d = start("kv_producer", model="shared", tp=2), start("kv_consumer", model="shared")
    assert hand_over(p, d) == 1
    assert received_bytes(d) == 99 * 2 * toy_model.HEADS * toy_model.HEAD_SIZE * 2 * 2


def test_a_block_that_is_loaded_in_part_holds_no_nan_beside_a_state(start):
    p, d = start("kv_producer", model="mamba"), start("kv_consumer", model="mamba")
    assert hand_over(p, d) == 1
    assert torch.isfinite(d.last_blocks["d"]).all()


def test_prefill_context_parallelism_is_refused(model_config):
    config = new_config(model_config, Shape(), "kv_consumer", 0, {})
    config.parallel_config.prefill_context_parallel_size = 2
    with pytest.raises(ValueError, match="context parallelism"):
        KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, None)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({"model": "mla", "tp": 2, "dcp": 2, **UNKNOWN}, "context parallelism"),
        ({"tp": 4, "dcp": 2}, "context parallelism"),
        ({**FP8, **CONVERTS}, "cannot convert"),
        ({**SCALED_FP8, **CONVERTS, **UNKNOWN}, "cannot convert"),
    ],
    ids=str,
)
def test_what_would_need_a_guess_is_refused_at_the_start(start, shape, cause):
    with pytest.raises(ValueError, match=cause):
        start("kv_consumer", **shape)


def test_context_parallel_ranks_may_hold_nothing_of_a_prompt_or_of_its_end(start):
    shape = {"tp": 8, "dcp": 2, "interleave": 16}
    p, d = start("kv_producer", **shape), start("kv_consumer", **shape)
    for length in (2, 17, 18, 33, 34, 70, 100):
        assert hand_over(p, d, PROMPT[:length], name=length) == 1
        assert overlap(p, d, [1, *PROMPT[:length]], name=-length) == 1
