"""Small checkpoints of each kind of cache, made from a seed, so that servers need no download."""

import json

import safetensors.torch
import tokenizers
import torch
import transformers

VOCABULARY = 4096
# Of the dense model's keys and values.
TOKEN_VALUES = 4 * 4 * 128 * 2

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_KINDS = {
    "dense": {
        "model_type": "mistral",
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "sliding_window": None,
    },
    "mla": {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 16,
        "q_lora_rank": 256,
        "moe_layer_freq": 1,
        "first_k_dense_replace": 4,
    },
    "window": {
        "model_type": "gemma2",
        "num_key_value_heads": 4,
        "head_dim": 64,
        "query_pre_attn_scalar": 64,
        "hidden_act": "gelu_pytorch_tanh",
        "sliding_window": 100,
        "attn_logit_softcapping": 0.0,
        "final_logit_softcapping": None,
        "tie_word_embeddings": True,
    },
    "mamba": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M*M-",
        "num_key_value_heads": 4,
        "head_dim": 64,
        "mamba_num_heads": 16,
        "mamba_head_dim": 64,
        "n_groups": 8,
    },
    "draft": {"model_type": "llama", "num_hidden_layers": 1, "head_dim": 64},
}
_KINDS["mla with yarn"] = _KINDS["mla"] | {
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 4.0,
        "original_max_position_embeddings": 2048,
    }
}


def write(folder, kind, seed=1):
    config = transformers.AutoConfig.for_model(**_COMMON | _KINDS[kind])
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            unit = "embed" in name and not config.tie_word_embeddings
            weight.data.normal_(0, 1 if unit else weight.shape[1] ** -0.5)
            # Uneven attention, so that each cached token shows.
            weight.data *= 2 if "q_proj" in name or "q_b_proj" in name else 1
    model.save_pretrained(folder)
    if kind == "draft":
        _make_eagle(folder, model)
    _write_tokenizer(folder)
    return folder


def _make_eagle(folder, model):
    """It takes a token beside the model's hidden state, and borrows the model's head."""
    weights = model.model.state_dict()
    weights = {name: weights[name] for name in weights if "input_layernorm" not in name}
    del weights["norm.weight"]
    width = model.config.hidden_size
    weights["fc.weight"] = (torch.randn(width, 2 * width) / (2 * width) ** 0.5).bfloat16()
    weights["fc.bias"] = torch.zeros(width).bfloat16()
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    model.config.architectures = ["LlamaForCausalLMEagle"]
    model.config.save_pretrained(folder)


def _write_tokenizer(folder):
    words = {f"w{token}": token for token in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "w0",  # which no other word begins with
        "chat_template": "{% for message in messages %}{{ message.content }} {% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
