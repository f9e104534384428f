"""A model without weights, whose cache says exactly what it should hold.

A token's KV is a hash of the text up to it, the layer and the global head. A forward pass checks
all that a real one would read, then writes what a real one would write. It finds its own addresses.
"""

import dataclasses
import itertools
import json

import safetensors.torch
import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.kv_cache_interface import KVQuantMode, MambaSpec

import release

LAYERS, HEADS, HEAD_SIZE = 4, 4, 8
WINDOW = 24
# Recurrent states: heads of WIDTH channels, and groups of DEPTH.
STATE_HEADS, WIDTH, STATE_GROUPS, DEPTH, TAPS = 8, 4, 4, 4, 3
_PRIME = 2039


def _prefix_hashes(tokens):
    chain = itertools.accumulate(tokens, lambda value, token: (value * 31 + token + 1) % _PRIME)
    return torch.tensor(list(chain))


def _mine(total, tp_rank, tp_size):
    first = tp_rank * total // tp_size
    return torch.arange(first, first + max(1, total // tp_size))


class Module(torch.nn.Module, AttentionLayerBase):
    """Stands where the model's attention module would, which needs the back end's kernels."""

    def __init__(self, layer, shape, tp_rank):
        super().__init__()
        self._layer = layer
        self._backend = type(
            "Backend", (), {"__module__": shape.backend_module, "get_name": lambda: shape.backend}
        )
        self.kv_cache_dtype = shape.cache_dtype
        self.is_draft_layer = layer.number >= LAYERS
        self.kv_sharing_target_layer_name = getattr(layer, "shares", None)
        scales = torch.tensor(shape.scales.get(layer.number, 1.0))
        self._k_scale = scales[_mine(HEADS, tp_rank, shape.tp)] if scales.dim() else scales
        self._v_scale = torch.tensor(1.0)

    def get_attn_backend(self):
        return self._backend

    def get_kv_cache_config(self, vllm_config):
        return self._layer.describe(vllm_config)


@dataclasses.dataclass
class SharingLayer:
    """Has no cache of its own."""

    number: int
    shares: str

    @property
    def name(self):
        return f"model.layers.{self.number}.self_attn.attn"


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
        quantized = config.cache_config.cache_dtype != "auto"
        return release.attention_layer(
            self.window,
            self.mla,
            block_size=config.cache_config.block_size,
            num_kv_heads=1 if self.mla else max(1, HEADS // tp_size),
            head_size=HEAD_SIZE,
            dtype=torch.uint8 if quantized else torch.float16,
            kv_quant_mode=KVQuantMode.FP8_PER_TENSOR if quantized else KVQuantMode.NONE,
        )

    def forward(self, cache, blocks, block_size, tokens, first, place):
        heads = torch.tensor([0]) if self.mla else _mine(HEADS, *place)
        values = _prefix_hashes(tokens)[:, None, None] + 101 * self.number + 17 * heads[:, None]
        values = ((values + torch.arange(cache.shape[-1])) % _PRIME).to(cache.dtype)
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
    kind: str = "MAMBA2"
    channels: str = "xbc"
    """Their order in the convolution. `x` has some for each head, the others for each group."""
    groups: int = STATE_GROUPS
    declared: bool = True
    """Whether the spec names its components."""
    dtype: torch.dtype = torch.float32

    @property
    def name(self):
        return f"model.layers.{self.number}.mixer"

    def describe(self, config):
        tp_size = config.parallel_config.tensor_parallel_size
        cache = config.cache_config
        spec = MambaSpec(
            block_size=cache.mamba_block_size,
            shapes=tuple(tuple(state.shape) for state in self._states([0], (0, tp_size))),
            dtypes=(torch.float16, self.dtype),
            mamba_type=MambaAttentionBackendEnum[self.kind],
            page_size_padded=cache.block_size * HEADS // tp_size * HEAD_SIZE * 4,
        )
        if self.declared:
            sizes = {name: len(self._channels(name, (0, tp_size))) for name in self.channels}
            shards = dict.fromkeys(self.channels.replace("x", ""), self.groups)
            spec = mamba_utils.create_conv_temporal_state_spec(
                spec, sizes, conv_part_max_tp_shards=shards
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

    def _channels(self, name, place):
        count, size = (STATE_HEADS, WIDTH) if name == "x" else (self.groups, DEPTH)
        return (_mine(count, *place)[:, None] * size + torch.arange(size)).flatten()

    def _states(self, tokens, place):
        seed = _prefix_hashes(tokens)[-1] + 101 * self.number
        parts = [100 * n + self._channels(name, place) for n, name in enumerate(self.channels)]
        conv = torch.cat(parts) + 300 * torch.arange(TAPS)[:, None]
        if mamba_utils.is_conv_state_dim_first():
            conv = conv.T.contiguous()
        state = _mine(STATE_HEADS * WIDTH * DEPTH, *place).view(-1, WIDTH, DEPTH)
        return ((seed + conv) % _PRIME).half(), (seed + state).to(self.dtype)


def _hybrid(**form):
    return [AttentionLayer(n) if n % 2 else MambaLayer(n, **form) for n in range(LAYERS)]


MODELS = {
    "full": [AttentionLayer(n) for n in range(LAYERS)],
    "mla": [AttentionLayer(n, mla=True) for n in range(LAYERS)],
    "tiled": [AttentionLayer(n, tiled=True) for n in range(LAYERS)],
    "window": [AttentionLayer(n, window=WINDOW if n % 2 else None) for n in range(LAYERS)],
    "tiled window": [
        AttentionLayer(n, WINDOW if n % 2 else None, tiled=True) for n in range(LAYERS)
    ],
    "shared": [
        *(AttentionLayer(n) for n in range(2)),
        *(SharingLayer(n, AttentionLayer(1).name) for n in range(2, LAYERS)),
    ],
    "drafted": [AttentionLayer(n) for n in range(LAYERS + 1)],
    "mamba": _hybrid(),
    "one-group mamba": _hybrid(groups=1),
    "int8 mamba": _hybrid(dtype=torch.int8, declared=False),
    "qkv mamba": _hybrid(kind="GDN_ATTN", channels="qkx"),
    "vkq mamba": _hybrid(kind="GDN_ATTN", channels="xkq"),
    # As NemotronShortcutGDPMixer.
    "undeclared vkq mamba": _hybrid(kind="GDN_ATTN", channels="xkq", declared=False),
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


def write_checkpoint(folder, seed=0, **config):
    """Only the connector reads these weights."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(HUGGING_FACE_CONFIG | config))
    safetensors.torch.save_file({"weight": torch.full((8,), seed)}, folder / "model.safetensors")
    return folder
