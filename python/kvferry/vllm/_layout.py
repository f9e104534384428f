"""Turns the tensors of one of vLLM's cache groups into a `KvCache`, and its blocks into slots.

Each layer is a torch tensor of [blocks, heads, tokens, content], with any strides. A slot is a
token where the back end is known to keep one row for each, and otherwise a whole block.
"""

import collections
import dataclasses
import enum
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kvferry as kf
from kvferry._serving.parts import Piece, cache_of, runs_of_channels

# Stands in a block table for a block that a request does not hold.
_NULL_BLOCK = 0

Tensor = Any


class Kind(enum.Enum):
    FULL = "keeps every token"
    WINDOW = "drops the blocks that attention has left behind"
    STATE = "keeps one recurrent state, that of the last token"


@dataclasses.dataclass(frozen=True)
class Rank:
    tp_rank: int
    tp_size: int
    total_layers: int
    cp_rank: int = 0
    cp_size: int = 1
    cp_run: int = 1
    """Ranks that hold the same heads take turns at this many tokens."""


@dataclasses.dataclass(frozen=True)
class Numbers:
    """Says how to read a row, so that it can be converted, or meet another engine's."""

    dtype: Any
    scales: Mapping[str, float | None]
    """By the label of each of the row's equal parts, in order. None unless it is quantized."""


@dataclasses.dataclass(frozen=True)
class Attention:
    name: str
    tensor: Tensor
    total_heads: int | None
    """None if only the back end knows how a block is divided among the ranks."""
    tiling: str | None = None
    """Names the order within a block, unless that is one row for each head of each token."""
    encoding: str = ""
    """What the dtype does not say."""
    pages_per_block: int = 1
    """The tensor may count the kernel's blocks, which divide the scheduler's."""
    written_by_attention: bool = False
    """Nothing in a step writes to the tensor after the module's first call."""
    numbers: Numbers | None = None


@dataclasses.dataclass(frozen=True)
class Component:
    """A part of a recurrent state, of which each rank holds a run of the channels."""

    name: str
    tensor: Tensor
    """As [blocks, channels, taps, content]."""
    max_shards: int | None = None
    """With more ranks than this, neighbours hold copies of one run."""


@dataclasses.dataclass(frozen=True)
class Recurrent:
    name: str
    components: Sequence[Component]


Layer = Attention | Recurrent


class Group:
    """The layers on this rank that share a block table."""

    def __init__(
        self, kind: Kind, block_size: int, layers: Sequence[Layer], rank: Rank, encoding: str = ""
    ) -> None:
        """`encoding` says what quantized values mean. It is the same on every rank."""
        self._kind = kind
        self._block_size = block_size
        self._rank = rank
        self._attention = [layer for layer in layers if isinstance(layer, Attention)]
        self._by_token = kind is not Kind.STATE and not any(a.tiling for a in self._attention)
        if rank.cp_size > 1 and not (kind is Kind.FULL and self._by_token):
            raise ValueError(
                "kvferry supports context parallelism only for full attention that moves as "
                f"tokens, which {layers[0].name} is not"
            )
        self.only_appends = kind is Kind.FULL and self._by_token
        """Whether a token leaves the bytes of those before it alone."""

        places = {layer.name: split_layer_name(layer.name)[0] for layer in layers}
        sharers = collections.Counter(places.values())
        pieces = [
            (places[layer.name], piece)
            for layer in layers
            for piece in self._named_pieces(layer, is_alone=sharers[places[layer.name]] == 1)
        ]
        self.layer_numbers = sorted({number for number, _ in pieces})
        self.lone_layers = {
            layer.name: places[layer.name]
            for layer in self._attention
            if layer.written_by_attention and sharers[places[layer.name]] == 1
        }
        """The numbers, by name, of the layers that are whole once that one module has run."""
        device = pieces[0][1].tensor.device
        self.gpu = device if device.type == "cuda" else None
        self.cache = cache_of(
            pieces,
            axes="page head token dim" if self._by_token else "slot head dim",
            tp_rank=rank.tp_rank,
            tp_size=rank.tp_size,
            cp_rank=rank.cp_rank,
            cp_size=rank.cp_size,
            total_layers=rank.total_layers,
            format=self._format(encoding),
        )

    def settled(self, computed: int, is_all: bool) -> int:
        """How many slots can leave once a request has `computed` tokens, which may be all."""
        if self._kind is not Kind.FULL and not is_all:
            return 0
        if self._kind is Kind.STATE:
            return 1
        if self._by_token:
            return computed
        return _blocks_for(computed, self._block_size) if is_all else computed // self._block_size

    def slots(
        self, blocks: Sequence[int], num_tokens: int, tokens: range
    ) -> kf.Pages | NDArray[np.int64]:
        """The slots of a request of `num_tokens`, less all that `tokens` does not need."""
        size = self._block_size
        if self._kind is Kind.STATE:
            return np.array([blocks[(tokens.stop - 1) // size] if tokens else -1], dtype=np.int64)

        if self._rank.cp_size > 1:
            return self._own_slots(blocks, num_tokens, tokens)

        table = np.full(_blocks_for(num_tokens, size), -1, dtype=np.int64)
        if tokens:
            held = slice(tokens.start // size, _blocks_for(tokens.stop, size))
            table[held] = blocks[held]
            table[table == _NULL_BLOCK] = -1
        if not self._by_token:
            return table
        if not tokens or (tokens.start % size == 0 and tokens.stop == num_tokens):
            split = self._attention[0].pages_per_block
            return kf.Pages((table[:, None] * split + np.arange(split)).ravel(), num_tokens)
        slots: NDArray[np.int64] = (table[:, None] * size + np.arange(size)).ravel()
        slots[: tokens.start] = slots[tokens.stop :] = slots[slots < 0] = -1
        return slots[:num_tokens]

    def clear_last_block(self, blocks: Sequence[int], tokens: range) -> None:
        """Zeroes the block that a load of `tokens` fills only in part, if there is one."""
        whole, rest = divmod(tokens.stop, self._block_size * self._rank.cp_size)
        if self._by_token and tokens and rest:
            block = blocks[whole]
            for layer in self._attention:
                pages = layer.pages_per_block
                layer.tensor[block * pages : (block + 1) * pages].zero_()

    def _own_slots(
        self, blocks: Sequence[int], num_tokens: int, tokens: range
    ) -> NDArray[np.int64]:
        rank, size = self._rank, self._block_size
        places = np.arange(tokens.start, tokens.stop)
        places = places[places // rank.cp_run % rank.cp_size == rank.cp_rank]
        own = places // (rank.cp_run * rank.cp_size) * rank.cp_run + places % rank.cp_run
        slots = np.full(num_tokens, -1, dtype=np.int64)
        slots[places] = np.asarray(blocks, dtype=np.int64)[own // size] * size + own % size
        return slots

    def _named_pieces(self, layer: Layer, is_alone: bool) -> Iterator[Piece]:
        """`is_alone` says that no other layer of the group has its number."""
        role = split_layer_name(layer.name)[1]
        if self._by_token and isinstance(layer, Attention) and layer.numbers is not None:
            assert layer.total_heads is not None
            scales = layer.numbers.scales
            parts = layer.tensor.view(layer.numbers.dtype).chunk(len(scales), dim=-1)
            for (label, scale), part in zip(scales.items(), parts, strict=True):
                yield Piece(
                    label if is_alone else f"{role} {label}", part, layer.total_heads, scale
                )
            return
        for piece in self._pieces_of(layer, self._rank.tp_size):
            dtype = str(piece.tensor.dtype).removeprefix("torch.")
            yield dataclasses.replace(
                piece, label=" ".join(filter(None, (role, piece.label, dtype)))
            )

    def _pieces_of(self, layer: Layer, tp_size: int) -> Iterator[Piece]:
        if isinstance(layer, Recurrent):
            for part in layer.components:
                yield from runs_of_channels(part.name, part.tensor, tp_size, part.max_shards)
        elif self._by_token:
            assert layer.total_heads is not None
            yield Piece(layer.encoding, layer.tensor, layer.total_heads)
        else:
            yield _whole_blocks(layer, tp_size)

    def _format(self, encoding: str) -> str:
        if self._kind is Kind.STATE:
            return "recurrent states"
        if self._by_token:
            return encoding
        tilings = sorted({layer.tiling or "rows" for layer in self._attention})
        blocks = f"blocks of {self._block_size} tokens, as {' and '.join(tilings)}"
        return f"{encoding} in {blocks}" if encoding else blocks


def split_layer_name(name: str) -> tuple[int, str]:
    """The layer's number in the whole model, and the name without it."""
    match = re.search(r"(?<![^.])[0-9]+(?![^.])", name)
    if match is None:
        raise ValueError(f"kvferry cannot place layer {name!r}, whose name has no number")
    return int(match[0]), f"{name[: match.start()]}*{name[match.end() :]}"


def _blocks_for(num_tokens: int, block_size: int) -> int:
    return -(-num_tokens // block_size)


def _whole_blocks(layer: Attention, tp_size: int) -> Piece:
    tensor = layer.tensor
    pages, heads, _tokens, _content = tensor.shape
    if layer.pages_per_block == 1 and tensor[0, 0].is_contiguous():
        if layer.total_heads is not None:
            return Piece(layer.encoding, tensor.flatten(2), layer.total_heads)
        label = f"{layer.encoding} in {tp_size} shards".strip()
        return Piece(label, tensor.flatten(2), heads * tp_size)

    blocks = tensor.unflatten(0, (pages // layer.pages_per_block, layer.pages_per_block))
    axes = sorted(range(1, 5), key=blocks.stride, reverse=True)
    in_memory_order = blocks.permute(0, *axes)
    if not in_memory_order[0].is_contiguous():
        raise ValueError(
            f"kvferry must move the blocks of {layer.name} whole, but neither they nor their heads "
            f"are contiguous: the shape is {tuple(tensor.shape)} and the strides are "
            f"{tuple(tensor.stride())}; try VLLM_KV_CACHE_LAYOUT=LBHNC"
        )
    order = "".join(f"{'BPHNC'[a]}{blocks.shape[a]}" for a in axes if blocks.shape[a] > 1)
    return Piece(
        f"{layer.encoding} {order}".strip(),
        in_memory_order.flatten(1).unsqueeze(1),
        1 if layer.total_heads == 1 else tp_size,
    )
