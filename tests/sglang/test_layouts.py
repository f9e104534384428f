"""SGLang's real pools in host memory, between ranks of unlike page sizes and parallelism.

Each byte is drawn for the whole model. A receiver's buffers must end up as those of a twin that was
given its share directly, and so be untouched everywhere else.
"""

import contextlib
import dataclasses
import types
import zlib

import pytest
import torch
from sglang.srt.configs import mamba_utils
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache import static_kv_storage
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_context, get_parallel

import kvferry as kf
from kvferry.sglang import _model
from kvferry.sglang._layout import Layout, Pools

LAYERS, TOKENS, WINDOW, SLOTS = 4, 150, 40, 512
FP8 = torch.float8_e4m3fn
HOST = {"device": "cpu", "enable_memory_saver": False}


@pytest.fixture(autouse=True)
def published():
    with get_context().override_server_args(), get_parallel().override(attn_dcp_size=1):
        yield


@dataclasses.dataclass(frozen=True)
class Shape:
    kind: str
    tp: int = 1
    pp: int = 1
    page: int = 1
    heads: int = 4
    dtype: torch.dtype = torch.bfloat16
    scale: float = 1.0
    backend: str = "triton"
    draft: bool = False


def drawn(*name, shape):
    seed = zlib.crc32(repr(name).encode())
    return torch.randint(1, 120, shape, generator=torch.Generator().manual_seed(seed)).byte()


def state_shape(kind, tp):
    """And the channels of its convolution, in runs that are each divided among the ranks."""
    if kind == "kimi":
        shape = mamba_utils.KimiLinearStateShape.create(tp_world_size=tp, num_heads=4, head_dim=8)
        return shape, (32, 32, 32)
    sizes = {"intermediate_size": 64, "num_heads": 8, "head_dim": 8, "state_size": 4}
    shape = mamba_utils.Mamba2StateShape.create(
        tp_world_size=tp, n_groups=4, conv_kernel=4, **sizes
    )
    return shape, (64, 16, 16)


class Rank:
    def __init__(self, shape, tp_rank, stage, seed):
        self.shape, self.tp_rank = shape, tp_rank
        self.layers = range(stage * LAYERS // shape.pp, (stage + 1) * LAYERS // shape.pp)
        # The others have a window or a recurrent state.
        is_hybrid = shape.kind in ("window", "mamba", "kimi")
        self.full = [n for n in self.layers if n % 2 or not is_hybrid]
        self.others = [n for n in self.layers if n not in self.full]
        self.states = self.draft = None
        self.pool = self._new_pool()
        if shape.draft and stage == shape.pp - 1:
            self.draft = self._plain(2, 0)

        order = torch.randperm(SLOTS // shape.page, generator=torch.Generator().manual_seed(seed))
        self.pages = (1 + order[: -(-TOKENS // shape.page)]).int()
        self.window_pages = self.pages.flip(0)
        self.state_slot = 1 + seed
        self.args = self._args()

    def _plain(self, count, first):
        shape = self.shape
        common = {"size": SLOTS, "page_size": shape.page, "dtype": shape.dtype, **HOST}
        common |= {"layer_num": count, "start_layer": first}
        latent = {"kv_lora_rank": 32, "qk_rope_head_dim": 8}
        if shape.kind == "mla":
            return pools.MLATokenToKVPool(**common, **latent)
        if shape.kind == "dsa":
            without = [n == 1 for n in range(first, first + count)]
            index = {"index_head_dim": 128, "kv_cache_dim": 56, "skip_topk_layers": without}
            return pools.DSATokenToKVPool(**common, **latent, **index)
        heads = max(1, shape.heads // shape.tp)
        return pools.MHATokenToKVPool(**common, head_num=heads, head_dim=16, v_head_dim=8)

    def _new_pool(self):
        shape = self.shape
        if not self.others:
            return self._plain(len(self.layers), self.layers[0])
        common = {"size": SLOTS, "page_size": shape.page, "dtype": shape.dtype, **HOST}
        common |= {"head_num": max(1, shape.heads // shape.tp), "head_dim": 16}
        common |= {"full_attention_layer_ids": self.full}
        if shape.kind == "window":
            return SWAKVPool(**common, size_swa=SLOTS, swa_attention_layer_ids=self.others)
        self.params = mamba_utils.Mamba2CacheParams(
            shape=state_shape(shape.kind, shape.tp)[0], layers=self.others
        )
        self.states = pools.MambaPool(
            size=4, spec_state_size=0, cache_params=self.params, mamba_layer_ids=self.others, **HOST
        )
        return pools.HybridLinearKVPool(**common, mamba_pool=self.states)

    def _args(self):
        """What SGLang would give a back end."""
        own = static_kv_storage._static_owner_region(self.pool)
        draft = self.draft.get_contiguous_buf_infos() if self.draft else ([], [])
        entries = static_kv_storage._static_state_entries(
            self.pool, draft_token_to_kv_pool=self.draft, total_kv_layers=LAYERS, state_pool=None
        )
        return types.SimpleNamespace(
            page_size=self.shape.page,
            kv_data_ptrs=[*own.ptrs, *draft[0]],
            kv_data_lens=[*own.lens, *draft[1]],
            state_types=[entry.state_type for entry in entries.wire_entries],
            state_data_ptrs=[list(region.ptrs) for region in entries.regions.values()],
            state_data_lens=[list(region.lens) for region in entries.regions.values()],
        )

    def layout(self):
        shape = self.shape
        model = _model.Model(
            LAYERS,
            shape.heads,
            dict.fromkeys(self.layers, (shape.scale, 1.0)),
            shape.backend,
            self.states and _model.conv_sections(self.params.shape),
        )
        own = Pools(self.pool, model, self.draft, _model.Model(2, shape.heads), self.states, WINDOW)
        return Layout(own, self.args, self.tp_rank, shape.tp)

    def state_indices(self, first_token):
        """As SGLang's queues list them."""
        begin = max(first_token, TOKENS - WINDOW) // self.shape.page
        lists = {
            "swa": self.window_pages[begin:].numpy(),
            "mamba": [torch.tensor(self.state_slot).numpy()],
            "dsa": self.pages[first_token // self.shape.page :].numpy(),
        }
        return [lists[kind.value] for kind in self.args.state_types]

    def buffers(self):
        inner = [getattr(self.pool, name, None) for name in ("full_kv_pool", "swa_kv_pool")]
        for pool in (self.pool, *inner, self.draft):
            for name in ("k_buffer", "v_buffer", "kv_buffer", "index_k_with_scale_buffer"):
                yield from getattr(pool, name, ())
        if self.states is not None:
            yield from (self.states.mamba_cache.temporal, *self.states.mamba_cache.conv)

    def fill(self, first_token=0):
        full = getattr(self.pool, "full_kv_pool", self.pool)
        self._fill_tokens(full, self.full, self.pages, first_token)
        if self.draft is not None:
            self._fill_tokens(self.draft, "ab", self.pages, first_token)
        if self.shape.kind == "window":
            first = max(first_token, TOKENS - WINDOW)
            pool = self.pool.swa_kv_pool
            self._fill_tokens(pool, self.others, self.window_pages, first)
        if self.states is not None:
            self._fill_states()

    def _fill_tokens(self, pool, layers, pages, first):
        size, tokens = self.shape.page, torch.arange(first, TOKENS)
        page, row = pages[tokens // size].long(), tokens % size
        is_mla = hasattr(pool, "kv_lora_rank")
        total = 1 if is_mla else self.shape.heads
        head = self.tp_rank * total // self.shape.tp
        for index, layer in enumerate(layers):
            for name in ["kv_buffer"] if is_mla else ["k_buffer", "v_buffer"]:
                rows = getattr(pool, name)[index].view(torch.uint8)
                values = drawn(name, layer, shape=(TOKENS, total, rows.shape[2]))
                rows[page * size + row] = values[tokens, head : head + rows.shape[1]]
            if self.shape.kind == "dsa" and len(index_pages := pool.index_key_cache.buffer[index]):
                for start, width in ((0, 128), (size * 128, 4)):
                    columns = start + row[:, None] * width + torch.arange(width)
                    values = drawn("index", layer, shape=(TOKENS, width))
                    index_pages[page[:, None], columns] = values[tokens]

    def _fill_states(self):
        cache, tp = self.states.mamba_cache, self.shape.tp

        def share(*name, shape):
            return drawn(*name, shape=shape).chunk(tp)[self.tp_rank]

        for index, layer in enumerate(self.others):
            heads, *rest = (state := cache.temporal[index, self.state_slot]).shape
            state.copy_(share("state", layer, shape=(heads * tp, *rest)))
            sections = enumerate(state_shape(self.shape.kind, tp)[1])
            conv = torch.cat([share("conv", layer, n, shape=(size, 3)) for n, size in sections])
            cache.conv[0][index, self.state_slot] = conv.T if self.shape.kind == "kimi" else conv


def ranks_of(shape, seed):
    return [Rank(shape, r, stage, seed) for stage in range(shape.pp) for r in range(shape.tp)]


def hand_over(prefill, decode, prefix=0):
    receivers, transfers = ranks_of(decode, 2), []
    with contextlib.ExitStack() as stack:
        common = {"coordinator": stack.enter_context(kf.Coordinator()).address, "model": "drawn"}
        common |= {"transport": "tcp", "staging_bytes": 1 << 22}
        for rank in receivers:
            layout = rank.layout()
            node = stack.enter_context(kf.Receiver(layout.caches, instance="decode", **common))
            pages = rank.pages[prefix // decode.page :].numpy()
            slots, skips = layout.reservation(pages, rank.state_indices(prefix), TOKENS)
            transfers.append(node.receive("request", slots, skip_tokens=skips))
        for rank in ranks_of(prefill, 1):
            rank.fill()
            layout = rank.layout()
            node = stack.enter_context(kf.Sender(layout.caches, instance="prefill", **common))
            transfers.append(offer := node.open("request", layout.counts(TOKENS)))
            first, rest = rank.pages.tensor_split([64 // prefill.page])
            for group, token, slots in (
                *layout.chunk(first.numpy(), range(64)),
                *layout.chunk(rest.numpy(), range(64, TOKENS)),
                *layout.ending(rank.state_indices(0), TOKENS),
            ):
                offer.push(slots, token, group=group)
            offer.finish()
        for transfer in transfers:
            transfer.wait(30)
    return receivers


PAIRS = [
    (Shape("mha", tp=4), Shape("mha", page=16)),
    (Shape("mha", pp=2, page=64), Shape("mha", tp=2, pp=4)),
    (Shape("mha", tp=4, heads=2, page=16), Shape("mha", tp=2, heads=2)),
    (Shape("mha", dtype=FP8, scale=2), Shape("mha", tp=2, dtype=FP8, scale=2, backend="fa3")),
    (Shape("mha", pp=2, draft=True), Shape("mha", tp=2, page=16, draft=True)),
    (Shape("mla", tp=2, pp=2), Shape("mla", tp=4, page=64)),
    (Shape("mla", tp=2, dtype=FP8, draft=True), Shape("mla", dtype=FP8, page=16, draft=True)),
    (Shape("dsa", pp=2, page=64, dtype=FP8), Shape("dsa", tp=2, page=64, dtype=FP8)),
    (Shape("dsa", tp=2, page=64, draft=True), Shape("dsa", page=64, draft=True)),
    (Shape("window", tp=2), Shape("window", page=64)),
    (Shape("window", pp=2, page=64), Shape("window", tp=4)),
    (Shape("mamba", tp=4, page=16), Shape("mamba", tp=2)),
    (Shape("mamba", pp=2), Shape("mamba", tp=4, page=16)),
    (Shape("kimi", tp=2), Shape("kimi", pp=2, page=64)),
]


def name_of(shape):
    changes = {k: v for k, v in vars(shape).items() if v != getattr(Shape, k, None)}
    return ",".join(f"{key}={value}" for key, value in changes.items())


@pytest.mark.parametrize("prefix", [0, 128])
@pytest.mark.parametrize(("prefill", "decode"), PAIRS, ids=name_of)
def test_every_byte_finds_its_place(prefill, decode, prefix):
    for rank, twin in zip(hand_over(prefill, decode, prefix), ranks_of(decode, 2), strict=True):
        twin.fill(prefix)
        for arrived, wanted in zip(rank.buffers(), twin.buffers(), strict=True):
            assert torch.equal(arrived.view(torch.uint8), wanted.view(torch.uint8))
        assert any(buffer.any() for buffer in rank.buffers())


@pytest.mark.parametrize(
    ("decode", "cause"),
    [
        (Shape("mha", dtype=FP8, scale=3), "scale differs"),
        (Shape("mha", dtype=torch.float8_e5m2, scale=2), "dtype differs"),
        (Shape("mha", dtype=FP8, scale=2, backend="torch_native"), "format differs"),
        (Shape("mha", dtype=FP8, scale=2, draft=True), "set of parts differs"),
    ],
)
def test_caches_that_differ_in_meaning_are_refused(decode, cause):
    with pytest.raises(kf.TransferError, match=cause):
        hand_over(Shape("mha", dtype=FP8, scale=2), decode)


def test_a_pool_of_another_class_is_refused():
    rank = Rank(Shape("mha"), 0, 0, 1)
    rank.pool.__class__ = pools.MHATokenToKVPoolFP4
    with pytest.raises(ValueError, match="MHATokenToKVPoolFP4"):
        rank.layout()


def test_state_of_another_kind_is_refused():
    rank = Rank(Shape("dsa", page=64), 0, 0, 1)
    rank.args.state_types.append(type(rank.args.state_types[0]).DSA_TAIL)
    with pytest.raises(ValueError, match="dsa_tail"):
        rank.layout()


def test_a_buffer_that_would_stay_behind_is_refused():
    rank = Rank(Shape("mamba"), 0, 0, 1)
    rank.args.state_data_ptrs[0].append(4096)
    rank.args.state_data_lens[0].append(64)
    with pytest.raises(ValueError, match="all the buffers of this model's mamba"):
        rank.layout()
