"""A worker of vLLM with seeded weights."""

from typing import Any
from unittest import mock

import seeded_weights
from vllm.platforms import current_platform

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as _Worker
else:
    from vllm.v1.worker.gpu_worker import Worker as _Worker


class Worker(_Worker):
    def load_model(self, **options: Any) -> None:
        with seeded_weights.shared_layers():
            super().load_model(**options)
        seeded_weights.fill(self.get_model())

    def determine_available_memory(self) -> int:
        # It would compile the sampler's kernels for half a minute, and all requests are greedy.
        with mock.patch.object(self.model_runner, "_dummy_sampler_run", create=True):
            return int(super().determine_available_memory())
