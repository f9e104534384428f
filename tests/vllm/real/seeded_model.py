"""A small checkpoint made from a seed, so that real servers need no download.

vLLM's dummy weights are too small for the cache to matter. With these, attention is uneven and each
cached token shows in the log-probabilities.
"""

import json

import safetensors.torch
import tokenizers
import torch

VOCABULARY = 4096
_LAYERS, _HEADS, _KV_HEADS, _HEAD_SIZE = 4, 8, 4, 128
_WIDTH = _HEADS * _HEAD_SIZE
# Keys and values, in bfloat16.
TOKEN_BYTES = _LAYERS * _KV_HEADS * _HEAD_SIZE * 2 * 2

_CONFIG = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": _WIDTH,
    "intermediate_size": 2 * _WIDTH,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": _KV_HEADS,
    "head_dim": _HEAD_SIZE,
    "max_position_embeddings": 8192,
    "sliding_window": None,
    "tie_word_embeddings": False,
}
# Rows and columns.
_MATRICES = {
    "self_attn.q_proj": (_WIDTH, _WIDTH),
    "self_attn.k_proj": (_KV_HEADS * _HEAD_SIZE, _WIDTH),
    "self_attn.v_proj": (_KV_HEADS * _HEAD_SIZE, _WIDTH),
    "self_attn.o_proj": (_WIDTH, _WIDTH),
    "mlp.gate_proj": (2 * _WIDTH, _WIDTH),
    "mlp.up_proj": (2 * _WIDTH, _WIDTH),
    "mlp.down_proj": (_WIDTH, 2 * _WIDTH),
}


def write(folder, seed, kv_heads=_KV_HEADS):
    write_config(folder, num_key_value_heads=kv_heads)
    weights = {
        name: tensor[: kv_heads * _HEAD_SIZE] if "k_proj" in name or "v_proj" in name else tensor
        for name, tensor in _weights(seed).items()
    }
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return folder


def write_config(folder, **changes):
    """A model without weights, for `--load-format dummy`. A change to None removes a key."""
    folder.mkdir()
    config = {k: v for k, v in (_CONFIG | changes).items() if changes.get(k, k) is not None}
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder)
    return folder


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    generator = torch.Generator().manual_seed(seed)
    shapes = {"A": (8, _WIDTH), "B": (_KV_HEADS * _HEAD_SIZE, 8)}
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{half}.weight": (
            torch.randn(shape, generator=generator) / shape[1] ** 0.5
        )
        for layer in range(_LAYERS)
        for half, shape in shapes.items()
    }
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    return folder


def text_of(tokens):
    return " ".join(f"w{token}" for token in tokens)


def _weights(seed):
    generator = torch.Generator().manual_seed(seed)

    def matrix(rows, columns):
        """Keeps the variance of what it multiplies."""
        return torch.randn(rows, columns, generator=generator) / columns**0.5

    weights = {
        "model.embed_tokens": torch.randn(VOCABULARY, _WIDTH, generator=generator),
        "model.norm": torch.ones(_WIDTH),
        "lm_head": matrix(VOCABULARY, _WIDTH),
    }
    for layer in range(_LAYERS):
        for name, shape in _MATRICES.items():
            weights[f"model.layers.{layer}.{name}"] = matrix(*shape)
        weights[f"model.layers.{layer}.self_attn.q_proj"] *= 2
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"model.layers.{layer}.{name}"] = torch.ones(_WIDTH)
    return {f"{name}.weight": tensor.bfloat16() for name, tensor in weights.items()}


def _write_tokenizer(folder):
    words = {text_of([token]): token for token in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token=text_of([0])))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": text_of([2]),
        "chat_template": "{% for message in messages %}{{ message.content }} {% endfor %}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
