"""A worker of vLLM whose weights come from a seed, and whose layers all share one layer's.

A step then does a real model's arithmetic and reads as many bytes, since a layer is many times the
size of the GPU's L2 cache. But a 7B shape takes 1 GB, so nine servers fit on one GPU.
"""

import zlib
from typing import Any
from unittest import mock

import torch
from vllm.platforms import current_platform

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as _Worker
else:
    from vllm.v1.worker.gpu_worker import Worker as _Worker


class Worker(_Worker):
    def load_model(self, **options: Any) -> None:
        first: dict[tuple[type, torch.Size], torch.Tensor] = {}

        def share(module: torch.nn.Module, _name: str, parameter: torch.Tensor | None) -> None:
            if parameter is not None and parameter.dim() == 2:
                parameter.data = first.setdefault((type(module), parameter.shape), parameter.data)

        with torch.nn.modules.module.register_module_parameter_registration_hook(share):
            super().load_model(**options)
        for name, parameter in self.get_model().named_parameters():
            if name.endswith("weight"):
                _fill(name, parameter.data)

    def determine_available_memory(self) -> int:
        # It would compile the sampler's kernels for half a minute, and all requests are greedy.
        with mock.patch.object(self.model_runner, "_dummy_sampler_run", create=True):
            return int(super().determine_available_memory())


def _fill(name: str, weight: torch.Tensor) -> None:
    """vLLM's dummy weights are too small for the cache to show in the result."""
    if weight.dim() == 1:
        weight.fill_(1)
    else:
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        weight.normal_(0, 1 if "embed" in name else weight.shape[1] ** -0.5, generator=generator)
