"""The scheduler's side of a prefill server: what to offer when, and which blocks that holds."""

import dataclasses
import time
from typing import Any

from vllm.v1.request import RequestStatus

from kvferry._serving import handover
from kvferry.vllm import _model, _ticket
from kvferry.vllm._layout import Kind
from kvferry.vllm._orders import Orders, Push
from kvferry.vllm._prompts import Prompts, adapter_path
from kvferry.vllm._recent import Recent
from kvferry.vllm._settings import Settings

PREFILLED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


@dataclasses.dataclass
class _Offer:
    request: Any
    transfer_id: str
    num_tokens: int
    awaited: bool
    """The router has named it, so a decode server may be waiting."""
    streams: bool
    stands: bool
    whole: bool
    """The decode server does not compute the last token, and so needs the one sampled after it."""
    ranks_left: int
    computed: int = 0
    closed: bool = False
    next_extension: float = 0.0
    held: dict[int, Any] = dataclasses.field(default_factory=dict)
    """Blocks, by id."""


class Departures:
    """Belongs to the scheduler's thread.

    An offer has its own references to the blocks that it has pushed, until every rank has reported
    its end. So it does not matter whether the request finishes or is preempted before that.
    """

    def __init__(
        self, config: Any, cache_config: Any, settings: Settings, prompts: Prompts, manager: Any
    ) -> None:
        self._settings = settings
        self._prompts = prompts
        self._manager = manager
        parallel = config.parallel_config
        self._tp_size = parallel.tensor_parallel_size
        self._ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        self._kinds = _model.group_kinds(cache_config)
        # Such a draft model rewrites the end of one chunk with the next.
        self._may_stream = config.num_prefill_lookahead_tokens <= 1
        # A state cannot be wound back, a window drops what the last token attends to, and a draft
        # model would store its guesses.
        self._stops_early = set(self._kinds.values()) != {Kind.FULL} or not self._may_stream
        self.only_appends = False
        """Whether a token leaves the bytes of those before it alone. Only the workers know."""

        self._by_request: dict[str, _Offer] = {}
        # By transfer id, from the first push until every rank has reported.
        self._open: dict[str, _Offer] = {}
        self._routed = Recent()

    @property
    def holds_blocks(self) -> bool:
        return bool(self._open)

    @property
    def will_free_blocks(self) -> bool:
        return any(offer.request.is_finished() for offer in self._open.values())

    def stands(self, transfer_id: str | None) -> bool:
        offer = self._open.get(transfer_id or "")
        return bool(offer and offer.stands and offer.closed and offer.ranks_left == self._ranks)

    def admit(self, request: Any) -> None:
        routed = handover.routed_id(request.kv_transfer_params)
        # The choices of `n` > 1 all carry one id.
        if routed and self._routed.claim(routed, request.request_id) != request.request_id:
            return
        whole = _ticket.asks(request.kv_transfer_params, "whole_prompt") and not self._stops_early
        num_tokens = (
            request.num_prompt_tokens if whole else self._prompts.tokens_to_hand_over(request)
        )
        if num_tokens and self._stops_early and not _cut_prompt(request, num_tokens):
            num_tokens = 0
        if routed and not self.only_appends:
            request.max_tokens = 1
        self._by_request[request.request_id] = _Offer(
            request,
            routed or _ticket.new_transfer_id(request.request_id),
            num_tokens,
            awaited=routed is not None,
            streams=routed is not None and self._may_stream,
            stands=_ticket.asks(request.kv_transfer_params, "standing"),
            whole=whole,
            ranks_left=self._ranks,
        )

    def on_scheduled(self, step: Any, orders: Orders) -> None:
        if not self._by_request:
            return
        growing = [index for index, kind in self._kinds.items() if kind is Kind.FULL]
        for request_id, count in step.num_scheduled_tokens.items():
            if (offer := self._by_request.get(request_id)) is None:
                continue
            # What another connector loads during a step is known to be right only afterwards.
            offer.streams &= not step.has_sync_kv_loads
            computed = min(offer.request.num_computed_tokens + count, offer.num_tokens)
            if offer.streams and offer.ranks_left and computed > offer.computed:
                waits_for_end = offer.whole or self._stops_early or not self.only_appends
                closes = computed == offer.num_tokens and not waits_for_end
                orders.writing.append(self._push(offer, computed, growing, closes, orders))

    def on_finished(self, request: Any, orders: Orders) -> dict[str, Any] | None:
        """The reply's parameters."""
        if (offer := self._by_request.pop(request.request_id, None)) is None:
            return None
        prefilled = request.status in PREFILLED
        # An abort leaves a closed offer alone: that is also how a stop string ends a request.
        if not offer.closed:
            if prefilled and offer.num_tokens and self._prompts.knows_adapter(request):
                offer.closed = True
                if offer.ranks_left:
                    groups = list(self._kinds)
                    orders.written.append(self._push(offer, offer.num_tokens, groups, True, orders))
            elif offer.awaited:
                orders.cancels += _ticket.open_ids(offer.transfer_id, offer.stands)
        if not prefilled:
            return None
        params = _ticket.params_for_decode(
            offer.transfer_id if offer.closed else None,
            offer.num_tokens,
            self._settings.options.of_nodes["instance"],
            self._tp_size,
            self._settings.options.hosts_coordinator,
        )
        if offer.stands and offer.closed:
            params["standing"] = True
        if not self._stops_early:
            # Not as `first_token`, which a router that passes these on would have forced.
            params["sampled_token"] = request.output_token_ids[0]
        return params

    def on_ended(self, transfer_id: str) -> None:
        offer = self._open[transfer_id]
        offer.ranks_left -= 1
        if not offer.ranks_left:
            del self._open[transfer_id]
            # The prefix cache evicts in this order, and should lose a prompt's end first.
            self._manager.block_pool.free_blocks(reversed(offer.held.values()))
            offer.held.clear()

    def _push(
        self, offer: _Offer, computed: int, groups: list[int], closes: bool, orders: Orders
    ) -> Push:
        request, opens = offer.request, offer.transfer_id not in self._open
        self._open[offer.transfer_id] = offer
        offer.computed, offer.closed = computed, closes
        if (now := time.monotonic()) >= offer.next_extension:
            offer.next_extension = now + self._settings.extension_interval_s
            if offer.awaited:
                orders.extensions += _ticket.open_ids(offer.transfer_id, offer.stands)

        table = self._manager.get_blocks(request.request_id)
        new = {
            block.block_id: block
            for index in groups
            for block in table.blocks[index]
            if block.block_id not in offer.held
        }
        self._manager.block_pool.touch(list(new.values()))
        offer.held |= new
        return Push(
            offer.transfer_id,
            offer.num_tokens,
            computed,
            table.get_block_ids(),
            opens,
            self._prompts.digests(request, offer.num_tokens) if closes else (),
            adapter_path(request),
            offer.stands,
            request.output_token_ids[0] if closes and offer.whole else None,
        )


def _cut_prompt(request: Any, num_tokens: int) -> bool:
    """Makes prefill stop after `num_tokens`, unless that would change what the request means."""
    cuts_media = any(
        feature.mm_position.offset + feature.mm_position.length > num_tokens
        for feature in request.mm_features
    )
    if cuts_media or request.skip_reading_external_kv or request.prompt_embeds is not None:
        return False
    request.prompt_token_ids = request.prompt_token_ids[:num_tokens]
    del request._all_token_ids[num_tokens:]
    request.num_prompt_tokens = num_tokens
    request.max_tokens = 1
    request.block_hashes.clear()
    request.update_block_hashes()
    return True
