"""What the ranks of a server tell each other at the start."""

from typing import Any, TypeVar

import torch

_T = TypeVar("_T")


def gather(value: _T, *groups: Any) -> list[_T]:
    """Every rank's value, in their order. All ranks of the engine's process groups must call it."""
    values = [value]
    for group in groups:
        lists = [values] * group.world_size
        if group.world_size > 1:
            torch.distributed.all_gather_object(lists, values, group=group.cpu_group)
        values = [value for some in lists for value in some]
    return values
