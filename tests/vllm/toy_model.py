"""A model without weights, whose cache says exactly what it should hold.

A token's KV is a hash of the text up to it, the layer and the global head. A forward pass checks
all that a real one would read, then writes what a real one would write. It finds its own addresses.
"""

import dataclasses
import itertools

import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.kv_cache_interface import MambaSpec

import release

HEADS, HEAD_SIZE = 4, 8
WINDOW = 24
# Mamba2: heads of WIDTH channels, and groups of DEPTH.
STATE_HEADS, WIDTH, STATE_GROUPS, DEPTH, TAPS = 8, 2, 4, 4, 3
_PRIME = 2039


def _prefix_hashes(tokens):
    chain = itertools.accumulate(tokens, lambda value, token: (value * 31 + token + 1) % _PRIME)
    return torch.tensor(list(chain))


def _mine(total, tp_rank, tp_size):
    first = tp_rank * total // tp_size
    return torch.arange(first, first + max(1, total // tp_size))


class Module(torch.nn.Module):
    """Stands where the model's attention module would, which needs the back end's kernels."""

    def __init__(self, backend):
        super().__init__()
        self._backend = backend

    def get_attn_backend(self):
        return self

    def get_name(self):
        return self._backend


@dataclasses.dataclass
class AttentionLayer:
    number: int
    window: int | None = None
    mla: bool = False
    tiled: bool = False

    @property
    def name(self):
        return f"model.layers.{self.number}.self_attn.attn"

    def describe(self, config):
        tp_size = config.parallel_config.tensor_parallel_size
        return release.attention_layer(
            self.window,
            self.mla,
            block_size=config.cache_config.block_size,
            num_kv_heads=1 if self.mla else max(1, HEADS // tp_size),
            head_size=HEAD_SIZE,
            dtype=torch.float16,
        )

    def forward(self, cache, blocks, block_size, tokens, first, place):
        heads = torch.tensor([0]) if self.mla else _mine(HEADS, *place)
        values = _prefix_hashes(tokens)[:, None, None] + 101 * self.number + 17 * heads[:, None]
        values = ((values + torch.arange(cache.shape[-1])) % _PRIME).half()
        if self.tiled:
            # Each head's block is stored transposed.
            cache = cache.flatten(2).unflatten(2, (cache.shape[3], -1)).transpose(2, 3)
        positions = torch.arange(len(tokens))
        slots = torch.tensor(blocks)[positions // block_size] * block_size + positions % block_size
        pages, rows = slots // cache.shape[2], slots % cache.shape[2]

        read = slice(max(0, first - self.window + 1) if self.window else 0, first)
        assert torch.equal(cache[pages[read], :, rows[read]], values[read]), self.name
        cache[pages[first:], :, rows[first:]] = values[first:]
        return cache[pages[-1]]


@dataclasses.dataclass
class MambaLayer:
    number: int

    @property
    def name(self):
        return f"model.layers.{self.number}.mixer"

    def describe(self, config):
        tp_size = config.parallel_config.tensor_parallel_size
        cache = config.cache_config
        spec = MambaSpec(
            block_size=cache.mamba_block_size,
            shapes=tuple(tuple(state.shape) for state in self._states([0], (0, tp_size))),
            dtypes=(torch.float16, torch.float32),
            page_size_padded=cache.block_size * HEADS // tp_size * HEAD_SIZE * 4,
        )
        return release.mamba_layer(cache.enable_prefix_caching, spec)

    def forward(self, cache, blocks, block_size, tokens, first, place):
        def as_bytes(count):
            states = self._states(tokens[:count], place)
            return torch.cat([state.flatten().view(torch.int8) for state in states])

        if first:
            held = cache[blocks[(first - 1) // block_size], 0, 0]
            assert torch.equal(held, as_bytes(first)), self.name
        cache[blocks[(len(tokens) - 1) // block_size], 0, 0] = as_bytes(len(tokens))

    def _states(self, tokens, place):
        seed = _prefix_hashes(tokens)[-1] + 101 * self.number
        x = _mine(STATE_HEADS * WIDTH, *place)
        b = _mine(STATE_GROUPS * DEPTH, *place)
        conv = torch.cat([x, 100 + b, 200 + b]) + 300 * torch.arange(TAPS)[:, None]
        if is_conv_state_dim_first():
            conv = conv.T.contiguous()
        state = _mine(STATE_HEADS * WIDTH * DEPTH, *place).view(-1, WIDTH, DEPTH)
        return ((seed + conv) % _PRIME).half(), (seed + state).float()


LAYERS = 4
MODELS = {
    "full": [AttentionLayer(n) for n in range(LAYERS)],
    "mla": [AttentionLayer(n, mla=True) for n in range(LAYERS)],
    "tiled": [AttentionLayer(n, tiled=True) for n in range(LAYERS)],
    "window": [AttentionLayer(n, window=WINDOW if n % 2 else None) for n in range(LAYERS)],
    "tiled window": [
        AttentionLayer(n, WINDOW if n % 2 else None, tiled=True) for n in range(LAYERS)
    ],
    "mamba": [AttentionLayer(n) if n % 2 else MambaLayer(n) for n in range(LAYERS)],
}

HUGGING_FACE_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8 * HEAD_SIZE,
    "num_attention_heads": 8,
    "num_key_value_heads": HEADS,
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": 256,
    "vocab_size": 1000,
}
