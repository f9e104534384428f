"""Sets up vLLM's cache and scheduler as its engine does. Groups got managers after release 0.32."""

import dataclasses
import inspect

from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.structured_output import StructuredOutputManager

HAS_MANAGER_CONFIGS = hasattr(specs, "ManagerConfig")


def _managed(spec, manager, **params):
    return specs.KVCacheLayerConfig(specs.ManagerConfig(manager, manager.Params(**params)), spec)


def attention_layer(window=None, mla=False, **shape):
    if HAS_MANAGER_CONFIGS:
        spec = (specs.MLAAttentionSpec if mla else specs.AttentionSpec)(**shape)
        if window:
            return _managed(spec, managers.SlidingWindowManager, sliding_window=window)
        return _managed(spec, managers.FullAttentionManager)
    if window:
        return specs.SlidingWindowSpec(sliding_window=window, **shape)
    return (specs.MLAAttentionSpec if mla else specs.FullAttentionSpec)(**shape)


def mamba_layer(prefix_caching, **shape):
    if HAS_MANAGER_CONFIGS:
        spec = specs.MambaSpec(**shape)
        return _managed(spec, managers.MambaManager, enable_prefix_caching=prefix_caching)
    return specs.MambaSpec(mamba_cache_mode="align" if prefix_caching else "none", **shape)


def plan_caches(config, layers_by_worker):
    """Each worker's cache configuration."""
    memory = [1 << 30] * len(layers_by_worker)
    if HAS_MANAGER_CONFIGS:
        from vllm.v1.core import kv_cache_planning as planning

        groups = planning.get_global_kv_cache_groups(config, layers_by_worker)
        return planning.get_kv_cache_configs(config, layers_by_worker, memory, groups)
    managers.register_all_kvcache_specs(config)
    return kv_cache_utils.get_kv_cache_configs(config, layers_by_worker, memory)


def new_scheduler(config, cache_configs):
    cache_config = kv_cache_utils.generate_scheduler_kv_cache_config(cache_configs)
    config.cache_config.num_gpu_blocks = cache_config.num_blocks
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(cache_config, config)
    cache_config.hash_block_size = sizes[1]
    stats = {"log_stats", "collect_stats"}.intersection(inspect.signature(Scheduler).parameters)
    return Scheduler(
        config,
        cache_config,
        StructuredOutputManager(config),
        *sizes,
        **dict.fromkeys(stats, True),
    )


def runner_output(request_ids, **fields):
    if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters:
        fields["req_id_to_index"] = {name: index for index, name in enumerate(request_ids)}
    return ModelRunnerOutput(request_ids, **fields)


@dataclasses.dataclass
class Backend:
    """Stands where the model's attention module would, which needs the back end's kernels."""

    name: str

    def get_attn_backend(self):
        return self

    def get_name(self):
        return self.name
