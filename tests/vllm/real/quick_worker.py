"""A worker of vLLM that starts quickly beside others, and whose dummy weights come from a seed."""

import zlib
from unittest import mock

import torch
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.v1.worker import gpu_worker

_EXTENSIBLE_BYTES = 1 << 30
# A state forgets slowly, so that the whole prompt shows in it.
_CONSTANTS = {"A": -0.05, "A_log": -3.0, "dt_bias": -2.0, "D": 0.0, "bias": 0.0}


class Worker(gpu_worker.Worker):
    def load_model(self, **options):
        with mock.patch.object(DummyModelLoader, "load_weights", _seed):
            super().load_model(**options)

    def determine_available_memory(self):
        if not self.cache_config.enable_extensible_kv_cache:
            # It would compile every kernel of the sampler, which takes half a minute.
            with mock.patch.object(self.model_runner, "_dummy_sampler_run", create=True):
                return super().determine_available_memory()
        # vLLM takes what other servers allocate or free meanwhile for its own doing.
        self.requested_memory = self.init_snapshot.free_memory = self.init_snapshot.total_memory
        super().determine_available_memory()
        return _EXTENSIBLE_BYTES


def _seed(_loader, model, model_config):
    """vLLM's own dummy weights are too small for the cache to show in the result."""
    kind = model_config.hf_config.model_type
    for name, parameter in model.named_parameters():
        weight, leaf = parameter.data, name.rpartition(".")[2]
        if leaf in _CONSTANTS:
            weight.fill_(_CONSTANTS[leaf])
        elif weight.dim() == 1:
            adds_one = kind.startswith(("gemma", "qwen3_5")) and "linear_attn" not in name
            weight.fill_(0 if adds_one else 1)
        elif weight.dim():
            deviation = weight[0].numel() ** -0.5
            if "embed" in name and not kind.startswith("gemma"):
                deviation = 1
            elif "qkv_proj" in name or "q_proj" in name or "q_b_proj" in name:
                deviation *= 1.5
            generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            weight.normal_(0, deviation, generator=generator)
