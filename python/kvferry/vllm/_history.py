"""A finished request's cache as a standing offer, which the next turn of its chat may fetch."""

import array
import collections
import dataclasses
import hashlib
import json
from typing import Any

from kvferry.vllm import _ticket
from kvferry.vllm._orders import Orders, Push
from kvferry.vllm._prompts import adapter_path

# A chat template may not give a reply back as it was generated, so several lengths are on offer.
_MARKS = 8
_MOST_OF_THE_POOL = 0.25


@dataclasses.dataclass
class _Standing:
    blocks: list[Any]
    ranks_left: int


class Histories:
    """Belongs to the scheduler's thread. Holds an offer's blocks until every rank has reported."""

    def __init__(self, config: Any, cache_config: Any, manager: Any) -> None:
        parallel = config.parallel_config
        self._ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        self._groups = cache_config.transfer_group_ids
        self._manager = manager
        self._standing: dict[str, _Standing] = {}
        # The turns of one chat share most of their blocks.
        self._holders = collections.Counter[int]()

    def __contains__(self, transfer_id: object) -> bool:
        return transfer_id in self._standing

    def publish(self, request: Any, orders: Orders) -> dict[str, Any] | None:
        """What the next turn needs to find it. None if there is nothing to add, or no room."""
        first = request.num_prompt_tokens
        written = request.num_computed_tokens - request.num_in_flight_tokens
        stop = min(written, request.num_tokens - 1)
        if stop <= first or not _is_text(request):
            return None
        table, pool = self._manager.get_blocks(request.request_id), self._manager.block_pool
        blocks = [block for index in self._groups for block in table.blocks[index]]
        new = sum(block.block_id not in self._holders for block in blocks)
        if len(self._holders) + new > _MOST_OF_THE_POOL * pool.num_gpu_blocks:
            return None

        transfer_id = _ticket.new_transfer_id(request.request_id)
        pool.touch(blocks)
        self._holders.update(block.block_id for block in blocks)
        self._standing[transfer_id] = _Standing(blocks, self._ranks)
        lengths = sorted({stop - (stop - first) * n // _MARKS for n in range(_MARKS)})
        digests = _digests(request, lengths)
        orders.standing.append(
            Push(
                transfer_id, stop, stop, table.get_block_ids(), True, digests, adapter_path(request)
            )
        )
        marks = [[length, digest.hex()] for length, digest in zip(lengths, digests, strict=True)]
        return {"remote_request_id": transfer_id, "marks": marks}

    def on_ended(self, transfer_id: str) -> None:
        standing = self._standing[transfer_id]
        standing.ranks_left -= 1
        if not standing.ranks_left:
            del self._standing[transfer_id]
            self._holders -= collections.Counter(block.block_id for block in standing.blocks)
            self._manager.block_pool.free_blocks(reversed(standing.blocks))


def match(request: Any, most_tokens: int) -> tuple[str, int, bytes] | None:
    """The id of the request's history, the longest start that it shares, and the digest of that.

    The marks come over HTTP, so they only choose a length. The holder's own digests decide.
    """
    history = request.kv_transfer_params.get("history")
    if not (isinstance(history, dict) and _is_text(request)):
        return None
    transfer_id = _ticket.transfer_id_in(history)
    try:
        marks = dict(history["marks"][:_MARKS])
    except (KeyError, TypeError, ValueError):
        return None
    lengths = sorted(n for n in marks if type(n) is int and 0 < n <= most_tokens)
    for length, digest in reversed(list(zip(lengths, _digests(request, lengths), strict=True))):
        if transfer_id and marks[length] == digest.hex():
            return transfer_id, length, digest
    return None


def _is_text(request: Any) -> bool:
    return not request.mm_features and request.prompt_embeds is None


def _digests(request: Any, lengths: list[int]) -> tuple[bytes, ...]:
    """Of the request's first tokens, for each of the ascending `lengths`."""
    text, digests = hashlib.sha256(json.dumps(["history", request.cache_salt]).encode()), []
    for start, stop in zip([0, *lengths], lengths, strict=False):
        text.update(array.array("q", request.all_token_ids[start:stop]))
        digests.append(text.digest())
    return tuple(digests)
