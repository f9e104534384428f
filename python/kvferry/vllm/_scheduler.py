"""The connector's half in vLLM's scheduler: decides what to offer, load and cancel."""

import collections
import dataclasses
import logging
import time
from typing import Any

from vllm.v1.request import RequestStatus

from kvferry.vllm import _model, _ticket
from kvferry.vllm._layout import Kind
from kvferry.vllm._media import Media
from kvferry.vllm._orders import HandOver, Orders
from kvferry.vllm._settings import Settings

_log = logging.getLogger("vllm.kvferry")

_REMEMBERED_TRANSFERS = 1 << 14
_EXTENSIONS_PER_TIMEOUT = 3


@dataclasses.dataclass
class _Arrival:
    """A decode request, from its admission until it first runs."""

    transfer_id: str
    num_tokens: int
    local_tokens: int = 0
    loading: bool = False
    next_extension: float = 0.0


class SchedulerSide:
    """Belongs to the scheduler's thread."""

    def __init__(self, config: Any, cache_config: Any, settings: Settings) -> None:
        self._settings = settings
        self._engine_id = config.kv_transfer_config.engine_id
        self._tp_size = config.parallel_config.tensor_parallel_size
        self._left_to_decode = _model.tokens_left_to_decode(config)
        kinds = set(_model.group_kinds(cache_config).values())
        self._has_state = Kind.STATE in kinds
        # A state cannot be wound back, a window drops what the last token attends to, and a draft
        # model would store its guesses.
        self._stops_early = kinds != {Kind.FULL} or config.num_prefill_lookahead_tokens > 1

        self._media = Media()
        self._unknown_adapters: set[str] = set()
        self._orders = Orders()
        # By request id.
        self._tokens_to_offer: dict[str, int] = {}
        self._arrivals: dict[str, _Arrival] = {}
        self._leaders: dict[str, str] = {}
        # The request that came first, by transfer id.
        self._claimants: collections.OrderedDict[str, str] = collections.OrderedDict()

        hosts = settings.hosts_coordinator and config.parallel_config.data_parallel_index == 0
        self._coordinator = settings.start_coordinator() if hosts else None

    def close(self) -> None:
        self._media.close()
        if self._coordinator is not None:
            self._coordinator.close()

    def admit(self, request: Any) -> None:
        params = request.kv_transfer_params
        num_tokens = max(0, request.num_prompt_tokens - self._left_to_decode)
        # What a local request leaves in the prefix cache may be offered later.
        if self._settings.sends or _ticket.asks(params, "do_remote_prefill"):
            self._media.admit(request)
        if _ticket.asks(params, "do_remote_prefill"):
            self._admit_decode(request, num_tokens)
            if request.request_id not in self._arrivals:
                _expect_no_load(request)
        elif _ticket.asks(params, "do_remote_decode") and self._settings.sends:
            if num_tokens and self._stops_early and not _cut_prompt(request, num_tokens):
                num_tokens = 0
            self._tokens_to_offer[request.request_id] = num_tokens

    def tokens_to_load(self, request: Any, local_tokens: int) -> int | None:
        """None means that the request should wait."""
        if self._leaders.get(request.request_id) in self._arrivals:
            return None
        arrival = self._arrivals.get(request.request_id)
        if arrival is None or arrival.loading:
            return 0
        if self._media.is_hashing(request):
            return None
        arrival.local_tokens = local_tokens
        return max(0, arrival.num_tokens - local_tokens)

    def on_allocated(self, request: Any, blocks: Any, external_tokens: int) -> None:
        arrival = self._arrivals.get(request.request_id)
        if arrival is None:
            return
        if not external_tokens:
            del self._arrivals[request.request_id]
        if arrival.loading:
            return
        arrival.loading = True
        _expect_no_load(request)

        tokens = range(arrival.local_tokens, arrival.local_tokens + external_tokens)
        # The scheduler may take fewer tokens than it was promised, which a state does not allow.
        described = tokens.stop if self._has_state else arrival.num_tokens
        self._orders.extensions.append(arrival.transfer_id)
        self._orders.loads.append(
            HandOver(
                request.request_id,
                arrival.transfer_id,
                arrival.num_tokens,
                tokens,
                blocks.get_block_ids(),
                self._digests(request, described) if tokens else (),
                _adapter_path(request),
            )
        )

    def on_finished(
        self, request: Any, blocks: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether to keep the blocks until they are reported sent, and the reply's parameters."""
        self._leaders.pop(request.request_id, None)
        if arrival := self._arrivals.pop(request.request_id, None):
            self._orders.cancels.append(arrival.transfer_id)
        try:
            return self._offer(request, blocks)
        finally:
            self._media.forget(request)

    def disown_adapters(self, paths: set[str]) -> None:
        """The decode server prefills their requests from now on."""
        self._unknown_adapters |= paths

    def has_orders(self) -> bool:
        return bool(self._orders)

    def take_orders(self) -> Orders:
        now = time.monotonic()
        for arrival in self._arrivals.values():
            if not arrival.loading and arrival.next_extension <= now:
                arrival.next_extension = now + self._settings.timeout_s / _EXTENSIONS_PER_TIMEOUT
                self._orders.extensions.append(arrival.transfer_id)
        orders, self._orders = self._orders, Orders()
        return orders

    def _offer(
        self, request: Any, blocks: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        num_tokens = self._tokens_to_offer.pop(request.request_id, None)
        prefilled = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        if num_tokens is None or request.status not in prefilled:
            return False, None
        transfer_id = None
        if num_tokens and _adapter_path(request) not in self._unknown_adapters:
            transfer_id = _ticket.new_transfer_id(request.request_id)
            self._orders.offers.append(
                HandOver(
                    request.request_id,
                    transfer_id,
                    num_tokens,
                    range(num_tokens),
                    blocks,
                    self._digests(request, num_tokens),
                    _adapter_path(request),
                )
            )
        params = _ticket.params_for_decode(transfer_id, num_tokens, self._engine_id, self._tp_size)
        return transfer_id is not None, params

    def _digests(self, request: Any, num_tokens: int) -> tuple[bytes, ...]:
        return _ticket.prompt_digests(request, num_tokens, self._media.digests(request))

    def _admit_decode(self, request: Any, num_tokens: int) -> None:
        transfer_id = _ticket.transfer_id_in(request.kv_transfer_params)
        if transfer_id is None or not self._settings.receives:
            cause = "this server is a kv_producer" if transfer_id else "kvferry did not write them"
            _log.warning(
                "Request %r is prefilled here despite its kv_transfer_params: %s",
                request.request_id,
                cause,
            )
        elif transfer_id in self._claimants:
            # The choices of `n` > 1 all carry one id. The first loads, and the others then find
            # the prompt in the prefix cache.
            self._leaders[request.request_id] = self._claimants[transfer_id]
        elif _adapter_path(request) in self._unknown_adapters:
            self._orders.cancels.append(transfer_id)
        else:
            self._claimants[transfer_id] = request.request_id
            if len(self._claimants) > _REMEMBERED_TRANSFERS:
                self._claimants.popitem(last=False)
            self._arrivals[request.request_id] = _Arrival(transfer_id, num_tokens)


def _adapter_path(request: Any) -> str | None:
    return None if request.lora_request is None else str(request.lora_request.lora_path)


def _expect_no_load(request: Any) -> None:
    # vLLM queues a request by this flag. The choices of one prompt may share the dictionary.
    request.kv_transfer_params = {**request.kv_transfer_params, "do_remote_prefill": False}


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
