"""A connector that prints a hash of each layer's cache, so that two servers' can be compared.

It reads vLLM's own tensors: the prefill server's when the offer has ended, and so after every
write, and the decode server's before the request runs.
"""

import hashlib
import json
import re

import torch
from vllm.v1.kv_cache_interface import MambaSpec

from kvferry.vllm import KvFerryConnector

# Less than any window of the tests.
_WINDOW_TOKENS = 200


def digests_in(log):
    """By transfer id and layer. A layer of nothing but zeros has None."""
    return dict(json.loads(line) for line in re.findall(r"DIGESTS (.*]) END", log))


class DigestConnector(KvFerryConnector):
    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self._tensors, self._offers, self._loads = kv_caches, {}, {}

    def bind_connector_metadata(self, connector_metadata):
        super().bind_connector_metadata(connector_metadata)
        orders = connector_metadata.orders
        self._offers |= {push.transfer_id: push for push in (*orders.written, *orders.writing)}
        self._loads |= {load.request_id: load for load in orders.loads}

    def get_transfer_results(self, finished_req_ids):
        results = super().get_transfer_results(finished_req_ids)
        for request_id in results.finished_recving:
            self._print(self._loads.pop(request_id))
        return results

    def build_connector_worker_meta(self):
        meta = super().build_connector_worker_meta()
        for transfer_id in meta.news.ended_offers if meta else ():
            self._print(self._offers.pop(transfer_id))
        return meta

    def _print(self, order):
        digests = {}
        for group, blocks in zip(self._kv_cache_config.kv_cache_groups, order.blocks, strict=True):
            for name, spec in group.kv_cache_specs.items():
                data = _read(group, spec, self._tensors[name], blocks, order.num_tokens).numpy()
                digests[name] = hashlib.sha256(data).hexdigest()[:16] if data.any() else None
        print(f"DIGESTS {json.dumps([order.transfer_id, digests])} END", flush=True)


def _read(group, spec, tensor, blocks, num_tokens):
    size = group.block_size
    if isinstance(spec, MambaSpec):
        states = [state[blocks[(num_tokens - 1) // size]] for state in spec.split_states(tensor)]
    else:
        whole = group.manager_cls.__name__ == "FullAttentionManager"
        tokens = torch.arange(0 if whole else max(0, num_tokens - _WINDOW_TOKENS), num_tokens)
        slots, rows = torch.tensor(blocks)[tokens // size] * size + tokens % size, tensor.shape[2]
        states = [tensor.view(torch.uint8)[slots // rows, :, slots % rows]]
    return torch.cat([state.contiguous().view(torch.uint8).flatten() for state in states]).cpu()
