"""Sets up vLLM's cache and scheduler as the engine of release 0.36 does."""

from unittest import mock

from vllm.config.lora import LoRAConfig
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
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
    # The toy model has no encoder, but its prompts may have media.
    scheduler.max_num_encoder_input_tokens = 1 << 10
    scheduler.encoder_cache_manager = EncoderCacheManager(1 << 10)
    return scheduler, by_worker


def adapter_loader(config):
    """A worker's own reader of adapters. The toy model has no layer to apply one to."""
    with mock.patch.object(config, "lora_config", LoRAConfig(lora_dtype="auto")):
        config.lora_config.verify_with_model_config(config.model_config)
        loader = LRUCacheWorkerLoRAManager(config, "cpu", {})
    loaded = {}
    loader._adapter_manager = mock.MagicMock(
        capacity=8,
        model=None,
        moe_ep_load_spec=None,
        supported_lora_modules=["q_proj"],
        packed_modules_mapping={},
        list_adapters=lambda: loaded,
        add_adapter=lambda adapter: loaded.update({adapter.id: adapter}),
    )
    return loader
