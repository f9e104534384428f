"""Remembers which request came first with a transfer id."""

import collections

_REMEMBERED_IDS = 1 << 14


class Recent:
    def __init__(self) -> None:
        self._claimants: collections.OrderedDict[str, str] = collections.OrderedDict()

    def claim(self, transfer_id: str, request_id: str) -> str:
        """The id of the first request, which may be this one."""
        first = self._claimants.setdefault(transfer_id, request_id)
        if len(self._claimants) > _REMEMBERED_IDS:
            self._claimants.popitem(last=False)
        return first
