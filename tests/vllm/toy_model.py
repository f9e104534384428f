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
        self._v_scale = torch.tensor(shape.value_scale)
        self.place = tp_rank, shape.tp
        self._cp = tp_rank % shape.dcp, shape.dcp, shape.interleave

    def stored(self, rows):
        """Rows of keys and then values, as the cache holds them."""
        if self.kv_cache_dtype == "auto":
            return rows
        dtype = torch.float8_e5m2 if self.kv_cache_dtype == "fp8_e5m2" else torch.float8_e4m3fn
        keys, values = rows.float().chunk(2, -1)
        rows = torch.cat([keys / self._k_scale.view(-1, 1), values / self._v_scale], -1)
        return rows.clamp(-448, 448).to(dtype).view(torch.uint8)

    def held(self, num_tokens):
        """The positions that this rank keeps, in the order in which it stores them."""
        rank, size, run = self._cp
        return torch.tensor([p for p in range(num_tokens) if p // run % size == rank], dtype=int)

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

    def forward(self, cache, blocks, block_size, tokens, first, module):
        heads = torch.tensor([0]) if self.mla else _mine(HEADS, *module.place)
        values = _prefix_hashes(tokens)[:, None, None] + 101 * self.number + 17 * heads[:, None]
        positions = module.held(len(tokens))
        values = module.stored(((values + torch.arange(cache.shape[-1])) % _PRIME / 16).half())
        values = values[positions]
        if self.tiled:
            # Each head's block is stored transposed.
            cache = cache.flatten(2).unflatten(2, (cache.shape[3], -1)).transpose(2, 3)
        order = torch.arange(len(positions))
        slots = torch.tensor(blocks)[order // block_size] * block_size + order % block_size
        pages, rows = slots // cache.shape[2], slots % cache.shape[2]

        new = positions >= first
        read = ~new & (positions > first - (self.window or len(tokens) + 1))
        assert torch.equal(cache[pages[read], :, rows[read]], values[read]), self.name
        cache[pages[new], :, rows[new]] = values[new]
        return cache[pages[-1]] if len(pages) else None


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

    def forward(self, cache, blocks, block_size, tokens, first, module):
        def as_bytes(count):
            states = self._states(tokens[:count], module.place)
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
