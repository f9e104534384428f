"""Stands for an offloading connector: keeps each request's blocks for a while, and has no hits."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)


class SavingConnector(KVConnectorBase_V1, SupportsHMA):
    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return True, None

    def get_finished(self, finished_req_ids):
        return finished_req_ids, None

    def _nothing(self, *arguments, **options):
        pass

    update_state_after_alloc = start_load_kv = _nothing
    wait_for_layer_load = save_kv_layer = wait_for_save = _nothing
