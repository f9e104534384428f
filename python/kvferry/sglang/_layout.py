"""Turns SGLang's pools into `KvCache`s, and its lists of pages into slots."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt.disaggregation.base.conn import KVArgs, StateType
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

import kvferry as kf
from kvferry._serving.parts import FIRST_GROUP, Piece, Tensor, cache_of, runs_of_channels
from kvferry.sglang._model import Model

WINDOW, STATE = "window", "state"
# The indexer has the attention's slots, so it is in its group.
_GROUPS = {StateType.DSA: None, StateType.SWA: WINDOW, StateType.MAMBA: STATE}
# These store keys and values that are divided by their scales. Others may ignore the scales.
_SCALING_BACKENDS = {"fa3", "flashinfer", "triton", "trtllm_mha"}


class Stretch(NamedTuple):
    """Some slots of one group."""

    group: str
    first_token: int
    slots: Any


@dataclasses.dataclass(frozen=True)
class Pools:
    tokens: Any
    model: Model
    draft: Any = None
    draft_model: Model | None = None
    states: Any = None
    window_tokens: int = 0
    """How many of a prompt's last tokens a window's pool keeps."""


class Layout:
    """One rank's caches, by group."""

    def __init__(self, own: Pools, args: KVArgs, tp_rank: int, tp_size: int) -> None:
        if others := [kind.value for kind in args.state_types if kind not in _GROUPS]:
            raise ValueError(f"kvferry does not support state of the kind {', '.join(others)}")
        self._tp_size = tp_size
        self._page_size: int = args.page_size
        self._window_tokens = own.window_tokens
        self._state_groups = [_GROUPS[kind] for kind in args.state_types]
        self._addresses: set[int] = set()

        pieces = {
            group: list(self._attention(pool, layers, own.model))
            for group, (pool, layers) in _attention_pools(own.tokens).items()
        }
        if own.draft is not None:
            pieces[FIRST_GROUP] += self._draft(own)
        if STATE in self._state_groups:
            pieces[STATE] = list(self._states(own.states, own.model))
        self._check_nothing_is_left(args)

        self.caches = {
            group: cache_of(
                some,
                "slot head dim" if group == STATE else "page token head dim",
                tp_rank=tp_rank,
                tp_size=tp_size,
                total_layers=own.model.layers,
                format=_format(group, own),
            )
            for group, some in pieces.items()
            if some
        }
        self.device = torch.device(next(p for s in pieces.values() for _, p in s).tensor.device)

    def counts(self, num_tokens: int) -> dict[str, int]:
        return {group: 1 if group == STATE else num_tokens for group in self.caches}

    def chunk(self, pages: Any, tokens: range) -> list[Stretch]:
        """`tokens` begin with a page."""
        if not tokens or FIRST_GROUP not in self.caches:
            return []
        return [Stretch(FIRST_GROUP, tokens.start, kf.Pages(pages, len(tokens)))]

    def ending(self, state_indices: Sequence[Any], num_tokens: int) -> list[Stretch]:
        """What is settled only with a prompt's last token."""
        stretches = []
        for group, indices in zip(self._state_groups, state_indices, strict=True):
            if group == STATE and STATE in self.caches:
                stretches.append(Stretch(STATE, 0, np.asarray(indices).reshape(1)))
            elif group == WINDOW and WINDOW in self.caches and len(indices):
                first = (self._pages_for(num_tokens) - len(indices)) * self._page_size
                stretches.append(Stretch(WINDOW, first, kf.Pages(indices, num_tokens - first)))
        return stretches

    def reservation(
        self, pages: Any, state_indices: Sequence[Any], num_tokens: int
    ) -> tuple[dict[str, Any], dict[str, int]]:
        """The slots and the tokens to skip. Each list of pages is a prompt's last ones."""
        indices = {FIRST_GROUP: pages, **dict(zip(self._state_groups, state_indices, strict=True))}
        slots: dict[str, Any] = {}
        for group in self.caches:
            if group == STATE:
                slots[group] = np.asarray(indices[group]).reshape(1)
            else:
                held = self._pages_for(num_tokens) - len(indices[group])
                table = np.concatenate([np.full(held, -1, np.int32), indices[group]])
                slots[group] = kf.Pages(table, num_tokens)
        # A sender with smaller pages has nothing of what lies before the window.
        behind = max(0, num_tokens - self._window_tokens)
        return slots, {group: behind if group == WINDOW else 0 for group in slots}

    def _pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._page_size)

    def _attention(
        self, pool: Any, layers: Sequence[int], model: Model
    ) -> Iterator[tuple[int, Piece]]:
        _check_pool(pool)
        for index, layer in enumerate(layers):
            scales = model.scales.get(layer, (1.0, 1.0))
            if isinstance(pool, pools.MHATokenToKVPool):
                # A rank with one head may be a replica. Too high a count at worst refuses a peer
                # with another TP size, whereas too low a one would take different heads for copies.
                heads = pool.head_num * self._tp_size
                heads = heads if pool.head_num > 1 else min(heads, model.most_kv_heads)
                buffers = pool.k_buffer[index], pool.v_buffer[index]
                for label, buffer, scale in zip("kv", buffers, scales, strict=True):
                    yield layer, self._rows(label, buffer, pool, heads, scale)
            elif len(buffer := pool.kv_buffer[index]):
                label = "latent"
                if pool.dsa_kv_cache_store_fp8:
                    label += " with scales" + (" in powers of two" * pool.kv_scale_ue8m0)
                yield layer, self._rows(label, buffer, pool, 1, scales[0])
            if isinstance(pool, pools.DSATokenToKVPool):
                yield from ((layer, piece) for piece in self._indexer(pool, index))

    def _rows(self, label: str, buffer: Tensor, pool: Any, heads: int, scale: float) -> Piece:
        self._addresses.add(buffer.data_ptr())
        # A pool that is sized after graph capture has addresses beyond its memory.
        slots = self._page_count(pool) * self._page_size
        pages = buffer[:slots].view(pool.dtype).unflatten(0, (-1, self._page_size))
        return Piece(label, pages, heads, scale if pool.dtype.itemsize == 1 else None)

    def _indexer(self, pool: Any, index: int) -> Iterator[Piece]:
        """A page has its tokens' keys, and then their scales."""
        buffer = pool.index_key_cache.buffer[index][: self._page_count(pool)]
        if len(buffer):
            self._addresses.add(buffer.data_ptr())
            halves = buffer.tensor_split([self._page_size * pool.index_key_bytes_per_token], 1)
            for label, half in zip(("index", "index scale"), halves, strict=True):
                yield Piece(label, half.unflatten(1, (self._page_size, 1, -1)), 1)

    def _page_count(self, pool: Any) -> int:
        return int(pool.size // self._page_size + 1)

    def _draft(self, own: Pools) -> Iterator[tuple[int, Piece]]:
        """As more parts of the model's last layer, whose stage of a pipeline has them."""
        assert own.draft_model is not None
        if own.draft.follows_target_swa_ids or own.draft.page_size != self._page_size:
            raise ValueError("kvferry does not support a draft model with pages of its own")
        pool, layers = _attention_pools(own.draft)[FIRST_GROUP]
        for layer, piece in self._attention(pool, layers, own.draft_model):
            label = f"draft {list(layers).index(layer)} {piece.label}"
            yield own.model.layers - 1, dataclasses.replace(piece, label=label)

    def _states(self, pool: Any, model: Model) -> Iterator[tuple[int, Piece]]:
        seen: dict[tuple[str, int], int] = {}
        for field, tensor, axis, layer in pool._iter_transfer_state_entries():
            self._addresses.add(tensor.data_ptr())
            # A layer may have several convolutions.
            seen[field, layer] = number = seen.get((field, layer), -1) + 1
            sections = model.conv_sections if field == "conv" else None
            for piece in self._state(f"{field} {number}", tensor, axis, field, sections):
                yield layer, piece

    def _state(
        self, label: str, tensor: Tensor, axis: int | None, field: str, sections: Any
    ) -> Iterator[Piece]:
        """`axis` is that of a slot along which the ranks divide it, if they do."""
        size = self._tp_size
        if axis is None:
            yield Piece(label, tensor.view(len(tensor), 1, -1), 1)
            return
        channels = tensor.shape[1 + axis]
        if field == "temporal":
            sections = [channels * size]
        if not sections or sum(sections) != channels * size or any(s % size for s in sections):
            # Only the layer knows how this is divided, so a peer needs the same TP size.
            yield Piece(f"{label} in {size} shards", tensor.view(len(tensor), 1, -1), size)
            return
        taps = int(np.prod(tensor.shape[1 : 1 + axis]))
        by_channel = tensor.view(len(tensor), taps, channels, -1).transpose(1, 2)
        for index, run in enumerate(by_channel.split([s // size for s in sections], 1)):
            yield from runs_of_channels(f"{label}.{index}", run, size)

    def _check_nothing_is_left(self, args: KVArgs) -> None:
        """Against the buffers that SGLang would have a back end move."""
        lists = {"cache": (args.kv_data_ptrs, args.kv_data_lens)} | {
            f"{kind.value} state {index}": (
                args.state_data_ptrs[index],
                args.state_data_lens[index],
            )
            for index, kind in enumerate(args.state_types)
        }
        for name, (addresses, sizes) in lists.items():
            if any(s and a not in self._addresses for a, s in zip(addresses, sizes, strict=True)):
                raise ValueError(f"kvferry does not know all the buffers of this model's {name}")


def _attention_pools(pool: Any) -> Mapping[str, tuple[Any, Sequence[int]]]:
    """Each with its layers' numbers in the whole model, by group."""
    if type(pool) is pools.HybridLinearKVPool:
        return {FIRST_GROUP: (pool.full_kv_pool, list(pool.full_attention_layer_id_mapping))}
    if type(pool) is SWAKVPool:
        places = pool.layers_mapping.items()
        return {
            FIRST_GROUP: (pool.full_kv_pool, [n for n, (_, slides) in places if not slides]),
            WINDOW: (pool.swa_kv_pool, [n for n, (_, slides) in places if slides]),
        }
    _check_pool(pool)
    return {FIRST_GROUP: (pool, range(pool.start_layer, pool.start_layer + pool.layer_num))}


def _check_pool(pool: Any) -> None:
    """By the exact class. Subclasses keep other things in their buffers."""
    kind = type(pool)
    if kind is pools.MHATokenToKVPool:
        odd = {
            f"the layout {pool.kv_cache_layout}": pool.kv_cache_layout != "nhd",
            "block scales": pool.k_scale_buffer is not None,
        }
    elif kind is pools.DSATokenToKVPool:
        odd = {"pooled index keys": pool.index_kpool > 1, "FP4 index keys": pool.index_k_fp4}
    elif kind is pools.MLATokenToKVPool:
        odd = {}
    else:
        raise ValueError(f"kvferry does not support SGLang's {kind.__name__}")
    if found := [name for name, is_so in odd.items() if is_so]:
        raise ValueError(f"kvferry does not support a {kind.__name__} with {' and '.join(found)}")


def _format(group: str, own: Pools) -> str:
    if group == STATE:
        return "recurrent states"
    notes = []
    pool = _attention_pools(own.tokens)[group][0]
    if isinstance(pool, pools.DSATokenToKVPool):
        notes.append("index keys in " + ("FP4" if pool.use_fp4_indexer else "FP8"))
    backend = own.model.attention_backend
    scaled = pool.dtype.itemsize == 1 and any(s != (1, 1) for s in own.model.scales.values())
    is_mla = isinstance(pool, pools.MLATokenToKVPool)
    if scaled and (is_mla or not _SCALING_BACKENDS.issuperset(backend.split("+"))):
        notes.append(f"scales as SGLang's {backend} applies them")
    return ", ".join(notes)
