"""vLLM's connector interface, passed on to the scheduler's side or a worker's."""

import contextlib
import dataclasses
import logging
from typing import Any

from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvferry.vllm import _adapters, _identity, _model
from kvferry.vllm._layout import Group
from kvferry.vllm._orders import News, Orders
from kvferry.vllm._scheduler import SchedulerSide
from kvferry.vllm._settings import Settings
from kvferry.vllm._stats import Metrics, Stats
from kvferry.vllm._worker import WorkerSide

_log = logging.getLogger("vllm.kvferry")


@dataclasses.dataclass
class _Metadata(KVConnectorMetadata):
    orders: Orders


@dataclasses.dataclass
class _News(KVConnectorWorkerMetadata):
    news: News

    def aggregate(self, other: "_News") -> "_News":
        return _News(self.news + other.news)


@dataclasses.dataclass
class _Handshake(KVConnectorHandshakeMetadata):
    only_appends: bool


class KvFerryConnector(KVConnectorBase_V1, SupportsHMA):
    """Hands a prompt's KV cache from a prefill server to a decode server. See docs/vllm.md."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _model.check_supported(vllm_config)
        self._settings = Settings.read(vllm_config.kv_transfer_config)
        self._side: SchedulerSide | WorkerSide | None = None
        if role is KVConnectorRole.WORKER:
            if self._settings.options.model_name is None:
                _identity.forbid_weight_updates(vllm_config)
            self._model_tag = _identity.model_tag(vllm_config, self._settings.options.model_name)
            _log.info("kvferry knows this model as %r", self._model_tag)
            self._adapters = _adapters.of_this_process()
            self._groups: dict[int, Group] = {}

    def shutdown(self) -> None:
        if self._side is not None:
            self._side.close()

    # What vLLM asks about the connector.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        # Only mapped memory lets another process at the pool. Neither of these registers it.
        private = kv_transfer_config.get_from_extra_config("transport", "auto") in ("tcp", "ucx")
        return KVCacheAccess.IN_PROCESS if private else KVCacheAccess.LEGACY_IPC

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler.

    @property
    def _scheduler(self) -> SchedulerSide:
        assert isinstance(self._side, SchedulerSide)
        return self._side

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._side = SchedulerSide(
            self._vllm_config, self._kv_cache_config, self._settings, kv_cache_manager
        )

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, _Handshake]) -> None:
        self._scheduler.departures.only_appends = all(m.only_appends for m in metadata.values())

    def on_new_request(self, request: Any) -> None:
        self._scheduler.admit(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        count = self._scheduler.arrivals.tokens_to_load(request, num_computed_tokens)
        return count, bool(count)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.on_allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _Metadata:
        return _Metadata(self._scheduler.take_orders(scheduler_output))

    def update_connector_output(self, connector_output: Any) -> None:
        for request_id in connector_output.failed_recving:
            self._scheduler.arrivals.on_failed(request_id)
        if (meta := connector_output.kv_connector_worker_meta) is not None:
            self._scheduler.on_news(meta.news)

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_work()

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.departures.will_free_blocks

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.on_finished(request)

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.on_finished(request)

    # In a worker.

    @property
    def _worker(self) -> WorkerSide:
        assert isinstance(self._side, WorkerSide)
        return self._side

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._groups = _model.read_groups(
            self._vllm_config,
            self._kv_cache_config,
            kv_caches,
            get_tensor_model_parallel_rank(),
            self._settings.converts,
        )
        if self._side is not None:
            self.on_kv_cache_ready()

    def on_kv_cache_ready(self) -> None:
        # Not before: the cache may yet be resized, and a hosted coordinator starts only now.
        self.shutdown()
        parallel = self._vllm_config.parallel_config
        self._side = WorkerSide(
            self._groups,
            self._settings,
            self._model_tag,
            self._adapters,
            rank=parallel.data_parallel_index * parallel.world_size + parallel.rank,
            clears_blocks=self._kv_cache_config.needs_kv_cache_zeroing,
        )

    def get_handshake_metadata(self) -> _Handshake:
        return _Handshake(all(group.only_appends for group in self._groups.values()))

    def bind_connector_metadata(self, connector_metadata: _Metadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._worker.before_step(connector_metadata.orders)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata().orders)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all of it has arrived."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        self._worker.after_layer(layer_name)

    def wait_for_save(self) -> None:
        self._worker.after_step(self._get_connector_metadata().orders)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        loaded = self._worker.take_loaded()
        return KVConnectorTransferResults(set(), loaded.ended, loaded.failed)

    def build_connector_worker_meta(self) -> _News | None:
        news = self._worker.take_news()
        return _News(news) if news else None

    def get_kv_connector_stats(self) -> Stats | None:
        records = self._side.take_records() if isinstance(self._side, WorkerSide) else []
        return Stats({"records": [list(record) for record in records]}) if records else None


# MultiConnector finds the class of a connector's statistics by its name alone.
with contextlib.suppress(ValueError):
    KVConnectorFactory.register_connector("KvFerryConnector", "kvferry.vllm", "KvFerryConnector")
