"""A connector that loses one token of each load, to show that the comparisons would notice."""

from kvferry.vllm import KvFerryConnector


class FaultyConnector(KvFerryConnector):
    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self._layers = list(kv_caches.values())
        self._loads = {}

    def start_load_kv(self, forward_context, **kwargs):
        super().start_load_kv(forward_context, **kwargs)
        self._loads |= {load.request_id: load for load in self._connector_metadata.orders.loads}

    def get_transfer_results(self, finished_req_ids):
        results = super().get_transfer_results(finished_req_ids)
        block_size = self._kv_cache_config.kv_cache_groups[0].block_size
        for load in map(self._loads.pop, results.finished_recving):
            block, row = divmod(load.tokens[len(load.tokens) // 2], block_size)
            for layer in self._layers:
                layer[load.blocks[0][block], :, row].zero_()
        return results
