"""Sets up vLLM's cache and scheduler as the engine of release 0.36 does."""

from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.structured_output import StructuredOutputManager


def attention_layer(window=None, mla=False, **shape):
    spec = (specs.MLAAttentionSpec if mla else specs.AttentionSpec)(**shape)
    if window:
        return managers.SlidingWindowManager.layer_config(spec, sliding_window=window)
    return managers.FullAttentionManager.layer_config(spec)


def mamba_layer(prefix_caching, spec):
    return managers.MambaManager.layer_config(spec, enable_prefix_caching=prefix_caching)


def plan_caches(config, layers_by_worker):
    """The scheduler, and each worker's cache configuration."""
    groups = kv_cache_planning.get_global_kv_cache_groups(config, layers_by_worker)
    memory = [1 << 30] * len(layers_by_worker)
    whole, by_worker = kv_cache_planning.plan_kv_cache(config, layers_by_worker, memory, groups)
    config.cache_config.num_gpu_blocks = whole.num_blocks
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(whole, config)
    alignment = kv_cache_utils.resolve_cache_hit_alignment_tokens(whole, config, *sizes)
    for cache_config in (whole, *by_worker):
        cache_config.hash_block_size = sizes[1]
        cache_config.cache_hit_alignment_tokens = alignment
    scheduler = Scheduler(
        config, whole, StructuredOutputManager(config), *sizes, collect_stats=True
    )
    return scheduler, by_worker
