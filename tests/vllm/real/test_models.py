"""Caches of every kind. Their kernels are not batch-invariant, so the caches are compared too."""

import json

import pytest

import seeded_model
from checks import are_free, check_close_hand_overs, counting, in_parallel
from digest_connector import digests_in
from seeded_model import TOKEN_BYTES

# Within a block, past a window, and past a prefill chunk and the indexer's choice.
LENGTHS = (18, 65, 500, 1026, 3000)
# FlashAttention 4, which vLLM would choose, needs the CuTe DSL.
FP8 = ["--kv-cache-dtype=fp8", '--attention-config={"flash_attn_version": 3}']
_MLA = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "num_hidden_layers": 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": None,
    "sliding_window": None,
    "kv_lora_rank": 512,
    "q_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    # No layer has experts.
    "first_k_dense_replace": 99,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
}
_SPARSE_MLA = _MLA | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 1536,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
_WINDOW = {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "sliding_window": 256,
    "query_pre_attn_scalar": 64,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "hidden_activation": "gelu_pytorch_tanh",
}
_MAMBA = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M*M-",
    "mamba_num_heads": 32,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "chunk_size": 128,
}
_DELTA_NET = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
}
# Changes to the dense model, options of both servers, and how many caches a server has.
MODELS = {
    "fp8": ({}, FP8, 4),
    "window": (_WINDOW, [], 4),
    "mla": (_MLA, [], 2),
    "sparse-mla": (_SPARSE_MLA, [], 4),
    "sparse-mla-fp8": (_SPARSE_MLA, ["--kv-cache-dtype=fp8_ds_mla"], 4),
    "mamba": (_MAMBA, [], 3),
    "delta-net": (_DELTA_NET, ["--gdn-prefill-backend=triton"], 4),
    "eagle": ({}, [], 5),
}


def start_pair(site, prompt, options, for_decode=(), **transfer):
    for name, role, own in (("prefill", "kv_producer", ()), ("decode", "kv_consumer", for_decode)):
        site.serve(
            name,
            site.connected(role, "prefill", timeout=120, **transfer),
            *("--load-format=dummy", *options, *own),
            block_size=None,
            VLLM_BATCH_INVARIANT="0",
            VLLM_TRITON_FORCE_FIRST_CONFIG="1",
        )
    site.proxy("proxy", "prefill", "decode")
    servers = site["proxy"], site["prefill"], site["decode"]
    # Kernels are compiled when they are first needed.
    warm = prompt(max(LENGTHS))
    in_parallel(lambda server: server.complete(prompt=warm, max_tokens=2), servers[1:])
    return servers


@pytest.mark.parametrize("name", MODELS)
def test_the_decode_server_gets_the_prefill_servers_cache(own_site, prompt, name):
    changes, options, num_caches = MODELS[name]
    own_site.model = seeded_model.write_config(own_site.folder / "model", **changes)
    if name == "eagle":
        draft = seeded_model.write_config(own_site.folder / "draft", num_hidden_layers=1)
        config = {"method": "eagle", "model": str(draft), "num_speculative_tokens": 3}
        options = [f"--speculative-config={json.dumps(config)}"]
    connector = "digest_connector.DigestConnector"
    proxy, prefill, decode = start_pair(own_site, prompt, options, connector=connector)

    prompts = [prompt(length) for length in LENGTHS]
    check_close_hand_overs(proxy, decode, prompts, tolerance=0.3)
    assert are_free(prefill, decode)
    sent, received = digests_in(prefill.log()), digests_in(decode.log())
    assert received == sent
    digests = {digest for layers in sent.values() for digest in layers.values()} - {None}
    assert len(digests) == len(prompts) * num_caches


def test_a_bfloat16_prefill_converted_to_fp8_comes_close_to_a_local_one(own_site, prompt):
    own_site.model = seeded_model.write_config(own_site.folder / "model")
    proxy, prefill, decode = start_pair(own_site, prompt, [], FP8, convert=True)
    with counting(decode) as counts:
        check_close_hand_overs(proxy, decode, [prompt(n) for n in LENGTHS], tolerance=0.5)
    assert counts["bytes"] == counts["loaded"] * TOKEN_BYTES // 2
    assert are_free(prefill, decode)
