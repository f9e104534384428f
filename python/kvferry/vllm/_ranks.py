"""What the ranks of a server tell each other at the start."""

from typing import Any, TypeVar

import torch

_T = TypeVar("_T")


def gather(value: _T, group: Any) -> list[_T]:
    """Every rank's value, in their order. All ranks of vLLM's `group` must call it."""
    values = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values
