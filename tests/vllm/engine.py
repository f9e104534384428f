"""One vLLM server's scheduler, block manager and connectors, around the toy model."""

import collections
import concurrent.futures
import contextlib
import copy
import dataclasses
import json
import pickle
import threading
import time
import types
from unittest import mock

import torch
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.engine import FinishReason
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.utils import add_kv_sharing_layers_to_kv_cache_groups, allocate_kv_cache

import release
import toy_model

init_none_hash(sha256)

MAX_TOKENS = 256
PROMPT = list(range(100, 200))
# What the proxies of vLLM's NIXL connector send to the prefill server.
FOR_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}


@dataclasses.dataclass
class Shape:
    model: str = "full"
    tp: int = 1
    pp: int = 1
    dcp: int = 1
    interleave: int = 1
    dp_index: int = 0
    block_size: int = 16
    kernel_block_size: int | None = None
    layout: str = "LBNHC"
    backend: str = "FLASH_ATTN"
    backend_module: str = "vllm.v1.attention.backends.toy"
    cache_dtype: str = "auto"
    scales: dict = dataclasses.field(default_factory=dict)
    """Of the keys, by layer: one figure, or one for each head of the model."""
    value_scale: float = 1.0
    prefix_caching: bool = True
    blocks: int = 128
    max_requests: int = 8
    policy: str = "fail"
    whole_graphs: bool = False
    """As under a CUDA graph of the whole model, the connector hears of no layer."""
    beside: dict | None = None
    """Another connector, which comes second in a MultiConnector."""
    in_workers: dict = dataclasses.field(default_factory=dict)
    """Parts of vLLM's configuration that the scheduler is spared."""


@dataclasses.dataclass
class Worker:
    layers: list
    by_name: dict
    tensors: dict
    modules: torch.nn.Module
    connector: object
    adapters: object


def new_model_config(folder, **options):
    defaults = {"dtype": "float16", "max_model_len": MAX_TOKENS}
    return configs.ModelConfig(
        str(folder), skip_tokenizer_init=True, enforce_eager=True, **defaults | options
    )


def new_config(model_config, shape, role, port, extra):
    connector = {
        "kv_connector": "KvFerryConnector",
        "kv_connector_module_path": "kvferry.vllm",
        "kv_role": role,
        "kv_port": port,
        "kv_connector_extra_config": extra,
    }
    if shape.beside:
        connector = {
            "kv_connector": "MultiConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"connectors": [connector, shape.beside]},
        }
    config = configs.VllmConfig(
        model_config=copy.copy(model_config),
        device_config=configs.DeviceConfig("cpu"),
        cache_config=configs.CacheConfig(
            block_size=shape.block_size,
            enable_prefix_caching=shape.prefix_caching,
            num_gpu_blocks_override=shape.blocks,
        ),
        scheduler_config=configs.SchedulerConfig(
            max_model_len=MAX_TOKENS,
            is_encoder_decoder=False,
            max_num_seqs=shape.max_requests,
            max_num_batched_tokens=64,
            async_scheduling=False,
        ),
        kv_transfer_config=configs.KVTransferConfig(
            **connector, kv_load_failure_policy=shape.policy
        ),
    )
    # Set late, since vLLM would hold them against the devices of this machine.
    config.scheduler_config.disable_hybrid_kv_cache_manager = False
    config.parallel_config.tensor_parallel_size = shape.tp
    config.parallel_config.pipeline_parallel_size = shape.pp
    config.parallel_config.decode_context_parallel_size = shape.dcp
    config.parallel_config.cp_kv_cache_interleave_size = shape.interleave
    config.parallel_config.data_parallel_index = shape.dp_index
    config.cache_config.kv_cache_layout = shape.layout
    config.cache_config.cache_dtype = shape.cache_dtype
    if shape.model.endswith("mamba"):
        cache = config.cache_config
        cache.mamba_block_size = shape.block_size if shape.prefix_caching else MAX_TOKENS
        cache.mamba_cache_mode = "align" if shape.prefix_caching else "none"
    return config


class Engine:
    def __init__(self, config, shape):
        layers = toy_model.MODELS[shape.model]
        per_stage = len(layers) // shape.pp
        ranks = [
            (layers[stage * per_stage :][:per_stage], tp_rank)
            for stage in range(shape.pp)
            for tp_rank in range(shape.tp)
        ]
        self.scheduler, cache_configs = release.plan_caches(
            config,
            [{layer.name: layer.describe(config) for layer in _cached(own)} for own, _ in ranks],
        )
        hybrid = shape.model.endswith(("window", "mamba"))
        assert len(cache_configs[0].kv_cache_groups) == 1 + hybrid
        try:
            with _collectives(shape) as as_rank, concurrent.futures.ThreadPoolExecutor(64) as pool:
                starts = [
                    pool.submit(as_rank, n, _new_worker, config, cache_configs[n], shape, *rank)
                    for n, rank in enumerate(ranks)
                ]
            self.workers = [start.result() for start in starts]
        except BaseException:
            self.scheduler.shutdown()
            raise
        self._shape = shape
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {
                divmod(rank, shape.tp): worker.connector.get_handshake_metadata()
                for rank, worker in enumerate(self.workers)
            }
        )
        self.after_layer = lambda layer: None
        self._group_of = {
            name: index
            for cache_config in cache_configs
            for index, group in enumerate(cache_config.kv_cache_groups)
            for name in group.layer_names
        }
        self._aggregator = KVOutputAggregator.from_connector(self.scheduler.connector, len(ranks))
        self._hasher = get_request_block_hasher(self.scheduler.hash_block_size, sha256)
        self._all_blocks = self.free_blocks

        # By request id.
        self.replies = {}
        self.computed_tokens = collections.Counter()
        self.last_blocks = {}
        self.reports = collections.Counter()
        self.stats = self.scheduler.connector.build_kv_connector_stats()

    def close(self):
        for worker in self.workers:
            worker.connector.shutdown()
        self.scheduler.shutdown()

    @property
    def free_blocks(self):
        return self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    @property
    def idle(self):
        return not self.scheduler.has_requests() and self.free_blocks == self._all_blocks

    def add(
        self,
        request_id,
        prompt,
        params=None,
        max_tokens=1,
        lora=None,
        media=None,
        salt=None,
        **sampling,
    ):
        sampling = SamplingParams(
            max_tokens=max_tokens, extra_args={"kv_transfer_params": params}, **sampling
        )
        request = Request(
            request_id,
            list(prompt),
            sampling,
            None,
            lora_request=lora,
            mm_features=media,
            cache_salt=salt,
            block_hasher=self._hasher,
        )
        self.scheduler.add_request(request)
        return request

    def add_lora(self, lora):
        for worker in self.workers:
            worker.adapters.add_adapter(lora)

    def abort(self, request_id):
        self.scheduler.finish_requests(request_id, RequestStatus.FINISHED_ABORTED)

    def step(self):
        """Does nothing where vLLM's loop would sleep."""
        if not self.scheduler.has_requests():
            return
        plan = self.scheduler.schedule()
        for request_id, count in plan.num_scheduled_tokens.items():
            self.computed_tokens[request_id] += count
        output = self._aggregator.aggregate([self._execute(w, plan) for w in self.workers])
        for outputs in self.scheduler.update_from_output(plan, output).values():
            self.replies.update({o.request_id: o for o in outputs.outputs if o.finished})
            if data := outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats:
                self.stats.aggregate(self.scheduler.connector.build_kv_connector_stats(data))

    def _execute(self, worker, plan):
        connector = worker.connector
        connector.bind_connector_metadata(pickle.loads(pickle.dumps(plan.kv_connector_metadata)))
        for block in plan.new_block_ids_to_zero or ():
            for layer in worker.layers:
                worker.tensors[layer.name][block] = 0
        ids = list(plan.num_scheduled_tokens)
        for layer in worker.layers if ids else ():
            for request_id, count in plan.num_scheduled_tokens.items():
                self._forward(worker, layer, request_id, count)
            if isinstance(layer, toy_model.AttentionLayer) and not self._shape.whole_graphs:
                connector.save_kv_layer(layer.name, worker.tensors[layer.name], None)
            self.after_layer(layer)
        requests = [self.scheduler.requests[request_id] for request_id in ids]
        sampled = [[7] if r.num_computed_tokens == r.num_tokens else [] for r in requests]
        connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(plan.finished_req_ids)
        self.reports.update((i, "sent", id(worker)) for i in results.finished_sending)
        self.reports.update((i, "received", id(worker)) for i in results.finished_recving)
        connector_output = KVConnectorOutput(
            finished_sending=results.finished_sending,
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_stats=connector.get_kv_connector_stats(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        return ModelRunnerOutput(
            ids, sampled_token_ids=sampled, kv_connector_output=connector_output
        )

    def _forward(self, worker, layer, request_id, count):
        request = self.scheduler.requests[request_id]
        if request.lora_request:
            worker.adapters.add_adapter(request.lora_request)
        end = request.num_computed_tokens
        manager = self.scheduler.kv_cache_manager
        group = self._group_of[layer.name]
        last_block = layer.forward(
            worker.tensors[layer.name],
            manager.get_block_ids(request_id)[group],
            manager.kv_cache_config.kv_cache_groups[group].block_size,
            request.all_token_ids[:end],
            end - count,
            worker.by_name[layer.name],
        )
        if last_block is not None:
            self.last_blocks.setdefault(request_id, last_block.clone())


def _cached(layers):
    return [layer for layer in layers if not isinstance(layer, toy_model.SharingLayer)]


@contextlib.contextmanager
def _collectives(shape):
    """Has threads stand for the ranks' processes. Gives a function that runs a call as one rank."""
    here = threading.local()

    def new_group(size):
        group = types.SimpleNamespace(world_size=size, values=[None] * size)
        group.cpu_group, group.barrier = group, threading.Barrier(size, timeout=20)
        return group

    stages = [new_group(shape.tp) for _ in range(shape.pp)]
    pipelines = [new_group(shape.pp) for _ in range(shape.tp)]

    def all_gather_object(into, value, group):
        group.values[here.tp_rank if group is stages[here.stage] else here.stage] = value
        group.barrier.wait()
        into[:] = group.values
        group.barrier.wait()

    def as_rank(rank, function, *arguments):
        here.stage, here.tp_rank = divmod(rank, shape.tp)
        return function(*arguments)

    with (
        mock.patch("torch.distributed.all_gather_object", all_gather_object),
        mock.patch.multiple(
            "vllm.distributed",
            get_tp_group=lambda: stages[here.stage],
            get_pp_group=lambda: pipelines[here.tp_rank],
            get_tensor_model_parallel_rank=lambda: here.tp_rank,
        ),
        mock.patch.multiple(
            "kvferry.vllm._connector", get_tensor_model_parallel_rank=lambda: here.tp_rank
        ),
    ):
        yield as_rank


def _new_worker(config, cache_config, shape, layers, tp_rank):
    modules = {layer.name: toy_model.Module(layer, shape, tp_rank) for layer in layers}
    config = copy.copy(config)
    config.compilation_config = copy.copy(config.compilation_config)
    config.compilation_config.static_forward_context = modules
    vars(config).update(shape.in_workers)
    kernel_sizes = shape.kernel_block_size and [shape.kernel_block_size] * len(
        cache_config.kv_cache_groups
    )
    layout = KVCacheLayout[shape.layout]
    tensors = allocate_kv_cache(cache_config, torch.device("cpu"), layout, kernel_sizes)
    for tensor in tensors.values():
        tensor.view(torch.int8).fill_(-1)  # NaN
    connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
    targets = {layer.name: layer.shares for layer in layers if layer not in _cached(layers)}
    add_kv_sharing_layers_to_kv_cache_groups(targets, cache_config.kv_cache_groups)
    connector.register_kv_caches(tensors | {name: tensors[of] for name, of in targets.items()})
    connector.on_kv_cache_ready()
    model = torch.nn.ModuleList(modules.values())
    adapters = release.adapter_loader(config)
    return Worker(_cached(layers), modules, tensors, model, connector, adapters)


def prefill(engine, prompt=PROMPT, request_id="p", **options):
    """Returns the reply's `kv_transfer_params`, as a proxy would see them."""
    engine.add(request_id, prompt, dict(FOR_PREFILL), **options)
    run(engine, until=lambda: request_id in engine.replies)
    return json.loads(json.dumps(engine.replies[request_id].kv_transfer_params))


def decode(p, d, params, prompt=PROMPT, request_id="d", **options):
    """Returns how many of the prompt's tokens `d` computed, or None if the request failed."""
    d.add(request_id, prompt, params, max_tokens=3, **options)
    return computed_by(d, p, request_id=request_id)


def computed_by(d, *others, request_id="d"):
    run(*others, d, until=lambda: request_id in d.replies)
    if d.replies[request_id].finish_reason is FinishReason.ERROR:
        return None
    return d.computed_tokens[request_id] - 2


def hand_over(p, d, prompt=PROMPT, name=""):
    return decode(p, d, prefill(p, prompt, f"p{name}"), prompt, f"d{name}")


def call_both(p, d, prompt=PROMPT, name="", **options):
    """As a router that calls both at once. Returns the decode server's request."""
    routed = {"transfer_id": f"routed{name}"}
    p.add(f"p{name}", prompt, {"do_remote_decode": True, **routed}, max_tokens=2, **options)
    return d.add(f"d{name}", prompt, {"do_remote_prefill": True, **routed}, max_tokens=3, **options)


def overlap(p, d, prompt=PROMPT, name=""):
    """Returns as `decode` does."""
    call_both(p, d, prompt, name)
    return computed_by(d, p, request_id=f"d{name}")


def outcomes(engine):
    summary = engine.stats.reduce().items()
    return {key: n for key, n in summary if not key.endswith(("_mib", "_ms", "_path"))}


def received_bytes(engine):
    return sum(record[2] for record in engine.stats.data["records"])


def run(*engines, until, seconds=20):
    deadline = time.monotonic() + seconds
    while not until():
        assert time.monotonic() < deadline, "the engines did not get there in time"
        for engine in engines:
            engine.step()
        time.sleep(0.001)
