"""What both servers must make of a request alike: its hand-over's id, and its prompt's digest."""

import collections
import dataclasses
import json
import weakref
from typing import Any

import torch

from kvferry._serving import handover

_REMEMBERED_IDS = 1 << 14


def router_params(req: Any) -> dict[str, Any]:
    """What `kvferry proxy` says of a hand-over. A client can say it too."""
    custom = req.sampling_params.custom_params
    params = custom.get("kvferry") if isinstance(custom, dict) else None
    return params if isinstance(params, dict) else {}


@dataclasses.dataclass(eq=False)
class TransferId:
    text: str
    counted_as: tuple[str, str] | None
    """None if a router has named the hand-over, and once it has failed."""


class TransferIds:
    """A room can be guessed, and can repeat. So an id is also made of the prompt and its salt.

    A request then neither meets nor cancels one with another prompt. Those that agree in all three
    are counted, since an id names one hand-over. Two servers' counts part when a request reaches
    only one, or one restarts. A hand-over then fails on each, which takes both back to the start.
    """

    def __init__(self) -> None:
        self._uses = collections.OrderedDict[tuple[str, str], int]()
        self._held = weakref.WeakValueDictionary[str, TransferId]()

    def take(self, req: Any, coordinator: str = "") -> TransferId:
        """Raises ValueError if the request can have none."""
        room = req.bootstrap_room
        # The decode scheduler takes a room of 0 for metadata that has yet to come.
        if type(room) is not int or not 0 < room < 1 << 64:
            raise ValueError(f"bootstrap_room must be from 1 to 2**64 - 1, not {room!r}")
        routed = handover.routed_id(router_params(req))
        names = json.dumps([room, req._user_cache_salt]).encode()
        unique = routed or handover.digest(req.origin_input_ids_unpadded, names).hex()[:32]

        key = coordinator, unique
        self._uses[key] = count = self._uses.pop(key, 0) + 1
        if len(self._uses) > _REMEMBERED_IDS:
            self._uses.popitem(last=False)
        if not routed:
            return self._hold(TransferId(handover.transfer_id(f"room-{room}.{count}", unique), key))
        if count > 1:
            raise ValueError("its transfer_id was used before")
        return TransferId(routed, None)

    def _hold(self, taken: TransferId) -> TransferId:
        # A count that has started afresh reaches such an id, and its cancel would hit the holder.
        if self._held.setdefault(f"{taken.counted_as} {taken.text}", taken) is not taken:
            raise ValueError("another request has this bootstrap_room and prompt; give it its own")
        return taken

    def release(self, taken: TransferId, failed: bool) -> None:
        """All ranks must call it at the same place among their calls of `take`."""
        if self._held.get(name := f"{taken.counted_as} {taken.text}") is taken:
            del self._held[name]
        if failed and taken.counted_as is not None:
            self._uses.pop(taken.counted_as, None)
            taken.counted_as = None


def prompt_digest(req: Any, num_tokens: int) -> bytes:
    """Covers all that decides the cache of the first tokens. Raises ValueError if it cannot."""
    others = []
    if req.multimodal_inputs is not None:
        others += [item.cache_key for item in req.multimodal_inputs.mm_items]
    if req.input_embeds is not None:
        others.append(_bytes_of(torch.as_tensor(req.input_embeds)))
    if (overrides := req.positional_embed_overrides) is not None:
        if not isinstance(overrides.embeds, torch.Tensor):
            raise ValueError("its positional_embed_overrides are not in this process's memory")
        others += [json.dumps(list(overrides.positions)).encode(), _bytes_of(overrides.embeds)]
    if req.bidir_prefix_len >= 0 or req.multi_item_delimiter_indices:
        masks = [req.bidir_prefix_len, list(req.multi_item_delimiter_indices or ())]
        others.append(json.dumps(masks).encode())
    return handover.digest(req.origin_input_ids[:num_tokens], *others)


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return tensor.float().cpu().numpy().tobytes()
