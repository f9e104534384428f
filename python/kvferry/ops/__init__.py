"""Other projects' cache operators, under their own signatures. Importing this needs torch.

Each module stands in for one upstream module, and registers its part of `torch.ops.kvferry`.
"""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError('kvferry.ops needs torch: pip install "kvferry[torch]"', name="torch")

from kvferry._native import ArgumentError
from kvferry.ops import flashinfer, lmcache, paged, sglang, sglang_hicache, vllm

__all__ = [
    "ArgumentError",
    "flashinfer",
    "lmcache",
    "paged",
    "sglang",
    "sglang_hicache",
    "vllm",
]
