"""The connector's half in vLLM's scheduler: gives each request to the role that it asks for."""

import copy
from typing import Any

from kvferry.vllm import _ticket
from kvferry.vllm._arrivals import Arrivals
from kvferry.vllm._departures import PREFILLED, Departures
from kvferry.vllm._history import Histories
from kvferry.vllm._orders import News, Orders
from kvferry.vllm._prompts import Prompts
from kvferry.vllm._settings import Settings


class SchedulerSide:
    """Belongs to the scheduler's thread."""

    def __init__(self, config: Any, cache_config: Any, settings: Settings, manager: Any) -> None:
        self._settings = settings
        self._forces_tokens = bool(config.model_config.enable_trace_replay)
        self._vocabulary = config.model_config.get_vocab_size()
        self._prompts = Prompts(config)
        self._orders = Orders()
        self.arrivals = Arrivals(config, cache_config, settings, self._prompts)
        self.departures = Departures(config, cache_config, settings, self._prompts, manager)
        self._histories = Histories(config, cache_config, manager)
        self._drafts = config.speculative_config is not None

        hosts = (
            settings.options.hosts_coordinator and config.parallel_config.data_parallel_index == 0
        )
        self._coordinator = settings.options.start_coordinator() if hosts else None

    def close(self) -> None:
        self._prompts.media.close()
        if self._coordinator is not None:
            self._coordinator.close()

    def admit(self, request: Any) -> None:
        params = request.kv_transfer_params
        # What a local request leaves in the prefix cache may be offered later.
        if self._settings.sends or _ticket.asks(params, "do_remote_prefill"):
            self._prompts.media.admit(request)
        if _ticket.asks(params, "do_remote_prefill"):
            self.arrivals.admit(request, self._orders)
        elif _ticket.asks(params, "do_remote_decode") and self._settings.sends:
            self.departures.admit(request)
            if self._settings.receives and self._has_prefixes:
                self.arrivals.admit_history(request, self._histories)

        token = _ticket.first_token_in(params, self._vocabulary)
        if token is not None and self._forces_tokens:
            # vLLM's sampler follows a trace as far as it goes, and draws for itself after that.
            request.sampling_params = copy.copy(request.sampling_params)
            request.sampling_params.trace_decode_token_ids = [token]

    def on_allocated(self, request: Any, blocks: Any, external_tokens: int) -> None:
        self.arrivals.on_allocated(request, blocks, external_tokens, self._orders)

    def on_finished(self, request: Any) -> dict[str, Any] | None:
        """The reply's parameters."""
        self.arrivals.on_finished(request, self._orders)
        params = self.departures.on_finished(request, self._orders) or {}
        self._prompts.media.forget(request)
        if _ticket.asks(request.kv_transfer_params, "describe"):
            params["takes_first_token"] = self._forces_tokens
            if self.departures.stands(_ticket.transfer_id_in(request.kv_transfer_params)):
                params["standing"] = True
        if self._keeps_history_of(request) and (
            history := self._histories.publish(request, self._orders)
        ):
            params["history"] = history | {"seconds": self._settings.history_s}
        return params or None

    def on_news(self, news: News) -> None:
        self._prompts.unknown_adapters |= news.unknown_adapters
        for transfer_id in news.ended_offers:
            owner = self._histories if transfer_id in self._histories else self.departures
            owner.on_ended(transfer_id)

    def has_work(self) -> bool:
        return bool(self._orders) or self.departures.holds_blocks

    def take_orders(self, step: Any) -> Orders:
        orders, self._orders = self._orders, Orders()
        self.arrivals.on_scheduled(orders)
        self.departures.on_scheduled(step, orders)
        return orders

    @property
    def _has_prefixes(self) -> bool:
        """Whether the cache of a text's first tokens is right for any text that begins so."""
        return self.departures.only_appends and not self._drafts

    def _keeps_history_of(self, request: Any) -> bool:
        return (
            _ticket.asks(request.kv_transfer_params, "keep_history")
            and self._settings.history_s > 0
            and self._has_prefixes
            and request.status in PREFILLED
            and self._prompts.knows_adapter(request)
        )
