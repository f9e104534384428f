"""Tells the first stage of a prefill pipeline how the later ones have ended."""

from typing import Any

import kvferry as kf

# One counter holds both the stages that are done and those that have failed.
_DONE, _FAILED = 1, 1 << 16


class Stages:
    """In SGLang the first stage decides when all free a request's pages, though it ends first.

    The others count their ends in the store of their process group. Each deletes the count when it
    lets go of the request, so the last leaves nothing.
    """

    def __init__(self, group: Any) -> None:
        self._later = group.world_size - 1
        self._is_first = group.rank_in_group == 0
        self._store = group.cpu_group.get_group_store() if self._later else None
        self._unreported: dict[str, kf.Outgoing] = {}

    def follow(self, transfer: kf.Outgoing) -> None:
        """Once it has had its last push, or has been given up."""
        if not self._is_first:
            self._unreported[transfer.request_id] = transfer

    def report_ends(self) -> None:
        for name, transfer in list(self._unreported.items()):
            if transfer.state is not kf.State.PENDING:
                self._count(name, _DONE if transfer.error is None else _FAILED)
                del self._unreported[name]

    def state_of_later(self, transfer: kf.Outgoing) -> kf.State:
        count = self._count(transfer.request_id, 0)
        if count >= _FAILED:
            return kf.State.FAILED
        return kf.State.DONE if count == self._later else kf.State.PENDING

    def forget(self, transfer: kf.Outgoing) -> None:
        if self._store is not None:
            self._unreported.pop(transfer.request_id, None)
            self._store.delete_key(transfer.request_id)

    def _count(self, name: str, amount: int) -> int:
        return 0 if self._store is None else int(self._store.add(name, amount))
