"""For each operator, random valid arguments and a plain PyTorch reference.

A case makes its buffers, does to them what the contract says, and returns the call that must do the
same to their twins.
"""

from ops import vllm_cases  # noqa: F401
from ops.paged_cases import FP8, HALVES
from ops.transfer_cases import DIRECT, KERNELS

__all__ = ["ALL", "DIRECT", "FP8", "HALVES", "KERNELS"]

ALL = KERNELS | DIRECT
