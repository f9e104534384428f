"""The scheduler's side of a decode server: what to load, and what to let go of."""

import dataclasses
import logging
import time
from typing import Any

from kvferry.vllm import _history, _model, _ticket
from kvferry.vllm._layout import Kind
from kvferry.vllm._orders import Load, Orders
from kvferry.vllm._prompts import Prompts, adapter_path
from kvferry.vllm._recent import Recent
from kvferry.vllm._settings import Settings

_log = logging.getLogger("vllm.kvferry")


@dataclasses.dataclass
class _Arrival:
    """A request with something to load, from its admission until it first runs."""

    transfer_id: str
    num_tokens: int
    history: bytes | None = None
    """The digest of those tokens, if they are an earlier turn's and this server is to prefill."""
    local_tokens: int = 0
    loading: bool = False
    next_extension: float = 0.0


class Arrivals:
    """Belongs to the scheduler's thread."""

    def __init__(self, cache_config: Any, settings: Settings, prompts: Prompts) -> None:
        self._settings = settings
        self._prompts = prompts
        self._has_state = Kind.STATE in _model.group_kinds(cache_config).values()
        # By request id.
        self._arrivals: dict[str, _Arrival] = {}
        self._leaders: dict[str, str] = {}
        self._claimed = Recent()

    def admit(self, request: Any, orders: Orders) -> None:
        request_id = request.request_id
        transfer_id = _ticket.transfer_id_in(request.kv_transfer_params)
        if transfer_id is None or not self._settings.receives:
            cause = "this server is a kv_producer" if transfer_id else "kvferry did not write them"
            _log.warning(
                "Request %r is prefilled here despite its kv_transfer_params: %s", request_id, cause
            )
        elif (first := self._claimed.claim(transfer_id, request_id)) != request_id:
            # The choices of `n` > 1 all carry one id. The first loads, and the others then find
            # the prompt in the prefix cache.
            self._leaders[request_id] = first
        elif not self._prompts.knows_adapter(request):
            orders.cancels.append(transfer_id)
        else:
            num_tokens = self._prompts.tokens_to_hand_over(request)
            self._arrivals[request_id] = _Arrival(transfer_id, num_tokens)
            return
        _expect_no_load(request)

    def admit_history(self, request: Any) -> None:
        found = _history.match(request, self._prompts.tokens_to_hand_over(request))
        if found and self._prompts.knows_adapter(request):
            arrival, request_id = _Arrival(*found), request.request_id
            if (first := self._claimed.claim(arrival.transfer_id, request_id)) == request_id:
                self._arrivals[request_id] = arrival
            else:
                self._leaders[request_id] = first

    def tokens_to_load(self, request: Any, local_tokens: int) -> int | None:
        """None means that the request should wait."""
        if self._leaders.get(request.request_id) in self._arrivals:
            return None
        arrival = self._arrivals.get(request.request_id)
        if arrival is None or arrival.loading:
            return 0
        if self._prompts.media.is_hashing(request):
            return None
        arrival.local_tokens = local_tokens
        return max(0, arrival.num_tokens - local_tokens)

    def on_allocated(self, request: Any, blocks: Any, external_tokens: int, orders: Orders) -> None:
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
        if arrival.history is None:
            # The scheduler may take fewer tokens than promised, which a state does not allow.
            described = tokens.stop if self._has_state else arrival.num_tokens
            digests = self._prompts.digests(request, described) if tokens else ()
            orders.extensions.append(arrival.transfer_id)
        elif tokens:
            digests = (arrival.history,)
        else:
            return
        orders.loads.append(
            Load(
                request.request_id,
                arrival.transfer_id,
                arrival.num_tokens,
                tokens,
                blocks.get_block_ids(),
                digests,
                adapter_path(request),
                _ticket.sender_in(request.kv_transfer_params),
                _ticket.asks(request.kv_transfer_params, "hosts_coordinator"),
                fetches=arrival.history is not None,
            )
        )

    def on_scheduled(self, orders: Orders) -> None:
        now = time.monotonic()
        for arrival in self._arrivals.values():
            if not (arrival.loading or arrival.history) and arrival.next_extension <= now:
                arrival.next_extension = now + self._settings.extension_interval_s
                orders.extensions.append(arrival.transfer_id)

    def on_finished(self, request: Any, orders: Orders) -> None:
        self._leaders.pop(request.request_id, None)
        arrival = self._arrivals.pop(request.request_id, None)
        if arrival and (arrival.loading or arrival.history is None):
            orders.cancels.append(arrival.transfer_id)


def _expect_no_load(request: Any) -> None:
    # vLLM queues a request by this flag. The choices of one prompt may share the dictionary.
    request.kv_transfer_params = {**request.kv_transfer_params, "do_remote_prefill": False}
