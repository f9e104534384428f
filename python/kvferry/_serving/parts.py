"""Names the parts of an engine's cache, and gathers its layers into a `KvCache`."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import kvferry as kf

# The one group of a model that has only full attention.
FIRST_GROUP = "0"
# A convolution has thousands of channels of a few bytes each, so several travel as one head. The
# number of heads must not depend on the TP size, and every usual TP size must divide it.
_USUAL_TP_SIZES = 32 * 3 * 5 * 7

Tensor = Any


@dataclasses.dataclass(frozen=True)
class Piece:
    """One part of one layer.

    Engines agree on attention that keeps a row for each token. Its labels are "k" and "v", or
    "latent" for MLA. Its tensors have the dtype that their values have, and FP8 has a scale.
    """

    label: str
    tensor: Tensor
    total_heads: int
    scale: float | None = None

    @property
    def name(self) -> str:
        """The layers of one part must be alike, and a mismatch then shows both shapes."""
        return f"{self.label} {self.total_heads}x{self.tensor.shape[-1]}".strip()


def cache_of(pieces: Iterable[tuple[int, Piece]], axes: str, **place: Any) -> kf.KvCache:
    """Takes each piece with its layer's number in the whole model, and `KvCache`'s arguments."""
    parts: dict[str, dict[int, Piece]] = {}
    for number, piece in sorted(pieces, key=lambda entry: entry[0]):
        parts.setdefault(piece.name, {})[number] = piece
    numbers = sorted({number for layers in parts.values() for number in layers})
    scales = {name: [p.scale for p in layers.values()] for name, layers in parts.items()}
    return kf.KvCache(
        {
            name: [layers[n].tensor if n in layers else None for n in numbers]
            for name, layers in parts.items()
        },
        axes,
        total_heads={
            name: next(iter(layers.values())).total_heads for name, layers in parts.items()
        },
        scales={name: values for name, values in scales.items() if None not in values} or None,
        layer_ids=numbers,
        **place,
    )


def runs_of_channels(
    label: str, tensor: Tensor, tp_size: int, max_shards: int | None = None
) -> Iterator[Piece]:
    """A part of a recurrent state, of which each rank holds a run of the channels.

    Args:
        tensor: As [slots, channels, taps, content]. The pieces are [slots, heads, content].
        max_shards: With more ranks than this, neighbours hold copies of one run.
    """
    total_heads = max_shards or math.lcm(
        math.gcd(tensor.shape[1] * tp_size, _USUAL_TP_SIZES), tp_size
    )
    if tensor[0].is_contiguous():
        runs = {label: tensor}
    else:
        runs = {f"{label} tap {tap}": row for tap, row in enumerate(tensor.unbind(2))}
    for name, run in runs.items():
        yield Piece(name, run.view(len(run), max(1, total_heads // tp_size), -1), total_heads)
