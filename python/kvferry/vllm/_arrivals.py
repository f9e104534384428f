"""The scheduler's side of a decode server: what to load, and what to let go of."""

import dataclasses
import enum
import logging
import time
from collections.abc import Container
from typing import Any

from kvferry.vllm import _history, _model, _ticket
from kvferry.vllm._layout import Kind
from kvferry.vllm._orders import Load, Orders
from kvferry.vllm._prompts import Prompts, adapter_path
from kvferry.vllm._recent import Recent
from kvferry.vllm._settings import Settings

_log = logging.getLogger("vllm.kvferry")

_LEAST_TO_FETCH = 256


class _Source(enum.Enum):
    HAND_OVER = "the offer's one hand-over"
    STANDING = "the standing offer of the same blocks"
    HISTORY = "an earlier turn's standing offer, on a server that is to prefill"
    NONE = "only what another request leaves in the prefix cache"


@dataclasses.dataclass
class _Arrival:
    """A request with something to load, from its admission until it first runs."""

    transfer_id: str
    num_tokens: int
    history: bytes = b""
    """The digest of those tokens, if they are an earlier turn's."""
    source: _Source = _Source.NONE
    stands: bool = False
    follows: bool = False
    """This server has had another request for the offer."""
    local_tokens: int = 0
    loading: bool = False
    next_extension: float = 0.0

    @property
    def load_id(self) -> str:
        standing = self.source is _Source.STANDING
        return _ticket.standing_id(self.transfer_id) if standing else self.transfer_id

    @property
    def open_ids(self) -> list[str]:
        if self.source is _Source.STANDING:
            return [_ticket.hold_id(self.transfer_id)]
        taken = self.source is _Source.HAND_OVER
        return _ticket.open_ids(self.transfer_id, self.stands) if taken else []


@dataclasses.dataclass
class _Takers:
    """The requests that carry one id, as the choices of `n` > 1 do. They load one after another,
    so each finds in the prefix cache what those before it have loaded."""

    choices_left: int
    queue: dict[str, _Arrival] = dataclasses.field(default_factory=dict)
    """By request id."""


class Arrivals:
    """Belongs to the scheduler's thread."""

    def __init__(
        self, config: Any, cache_config: Any, settings: Settings, prompts: Prompts
    ) -> None:
        self._settings = settings
        self._prompts = prompts
        self._has_state = Kind.STATE in _model.group_kinds(cache_config).values()
        self._is_first_engine = config.parallel_config.data_parallel_index == 0
        # A prefix cache has whole blocks, and a few tokens more cost a step less than a load does.
        self._least_to_fetch = min(config.cache_config.block_size, _LEAST_TO_FETCH)
        # By request id, and by transfer id.
        self._arrivals: dict[str, _Arrival] = {}
        self._takers: dict[str, _Takers] = {}
        self._claimed = Recent()

    def admit(self, request: Any, orders: Orders) -> None:
        params = request.kv_transfer_params
        transfer_id, stands = _ticket.transfer_id_in(params), _ticket.asks(params, "standing")
        if transfer_id is None or not self._settings.receives:
            cause = "this server is a kv_producer" if transfer_id else "kvferry did not write them"
            _log.warning(
                "Request %r is prefilled here despite its kv_transfer_params: %s",
                request.request_id,
                cause,
            )
        elif _ticket.asks(params, "release") or not self._prompts.knows_adapter(request):
            orders.cancels += _ticket.open_ids(transfer_id, stands)
        else:
            num_tokens = self._prompts.tokens_to_hand_over(request)
            arrival = self._enqueue(request, _Arrival(transfer_id, num_tokens, stands=stands))
            # Data parallelism spreads the choices over engines, and a hand-over is for one.
            yields = _ticket.choices_in(params) > 1 and not self._is_first_engine
            if stands and (arrival.follows or yields or _ticket.asks(params, "retry")):
                arrival.source = _Source.STANDING
            elif not arrival.follows:
                arrival.source = _Source.HAND_OVER
            if arrival.source is not _Source.NONE:
                return
        _expect_no_load(request)

    def admit_history(self, request: Any, own: Container[str]) -> None:
        """What this server has on offer itself is in its prefix cache."""
        found = _history.match(request, self._prompts.tokens_to_hand_over(request))
        if found and found[0] not in own and self._prompts.knows_adapter(request):
            arrival = self._enqueue(request, _Arrival(*found))
            if not arrival.follows:
                arrival.source = _Source.HISTORY

    def tokens_to_load(self, request: Any, local_tokens: int) -> int | None:
        """None means that the request should wait."""
        arrival = self._arrivals.get(request.request_id)
        if arrival is None or arrival.loading:
            return 0
        if next(iter(self._takers[arrival.transfer_id].queue)) != request.request_id:
            return None
        lacking = max(0, arrival.num_tokens - local_tokens)
        if arrival.source is _Source.NONE or (arrival.follows and lacking < self._least_to_fetch):
            return 0
        if self._prompts.media.is_hashing(request):
            return None
        arrival.local_tokens = local_tokens
        return lacking

    def on_allocated(self, request: Any, blocks: Any, external_tokens: int, orders: Orders) -> None:
        if (arrival := self._arrivals.get(request.request_id)) is None:
            return
        if not arrival.loading:
            arrival.loading = True
            _expect_no_load(request)
            # A load of nothing ends a hand-over.
            if external_tokens or arrival.source is _Source.HAND_OVER:
                orders.extensions += arrival.open_ids
                orders.loads.append(self._load(request, arrival, blocks, external_tokens))
        if not external_tokens:
            takers = self._dequeue(request.request_id)
            takers.choices_left -= 1
            if arrival.stands and not takers.choices_left:
                orders.cancels.append(_ticket.hold_id(arrival.transfer_id))

    def on_failed(self, request_id: str) -> None:
        """The others would each wait for an offer that may be gone."""
        if arrival := self._arrivals.get(request_id):
            for other in self._takers[arrival.transfer_id].queue.values():
                if not other.loading:
                    other.source = _Source.NONE

    def on_scheduled(self, orders: Orders) -> None:
        now = time.monotonic()
        for arrival in self._arrivals.values():
            if not arrival.loading and arrival.next_extension <= now:
                arrival.next_extension = now + self._settings.extension_interval_s
                orders.extensions += arrival.open_ids

    def on_finished(self, request: Any, orders: Orders) -> None:
        """A standing offer stays, for the router to try another server or to release it."""
        if (arrival := self._arrivals.get(request.request_id)) is None:
            return
        if arrival.loading or arrival.source is _Source.HAND_OVER:
            orders.cancels.append(arrival.load_id)
            self.on_failed(request.request_id)
        self._dequeue(request.request_id)

    def _enqueue(self, request: Any, arrival: _Arrival) -> _Arrival:
        request_id = request.request_id
        arrival.follows = self._claimed.claim(arrival.transfer_id, request_id) != request_id
        new = _Takers(_ticket.choices_in(request.kv_transfer_params))
        self._takers.setdefault(arrival.transfer_id, new).queue[request_id] = arrival
        self._arrivals[request_id] = arrival
        return arrival

    def _dequeue(self, request_id: str) -> _Takers:
        transfer_id = self._arrivals.pop(request_id).transfer_id
        takers = self._takers[transfer_id]
        del takers.queue[request_id]
        if not takers.queue:
            del self._takers[transfer_id]
        return takers

    def _load(self, request: Any, arrival: _Arrival, blocks: Any, count: int) -> Load:
        params = request.kv_transfer_params
        tokens = range(arrival.local_tokens, arrival.local_tokens + count)
        if arrival.source is _Source.HISTORY:
            digests: tuple[bytes, ...] = (arrival.history,)
        else:
            # The scheduler may take fewer tokens than promised, which a state does not allow.
            described = tokens.stop if self._has_state else arrival.num_tokens
            digests = self._prompts.digests(request, described) if tokens else ()
        return Load(
            request.request_id,
            arrival.load_id,
            arrival.num_tokens,
            tokens,
            blocks.get_block_ids(),
            digests,
            adapter_path(request),
            _ticket.sender_in(params),
            _ticket.asks(params, "hosts_coordinator"),
            fetches=arrival.source is not _Source.HAND_OVER,
        )


def _expect_no_load(request: Any) -> None:
    # vLLM queues a request by this flag. The choices of one prompt may share the dictionary.
    request.kv_transfer_params = {**request.kv_transfer_params, "do_remote_prefill": False}
