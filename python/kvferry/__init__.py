"""Moves KV caches from prefill workers to decode workers."""

from kvferry import _ucx
from kvferry._cache import KvCache
from kvferry._copy import check_indices, copy, gather, scatter
from kvferry._native import Pages, __version__
from kvferry._nodes import Coordinator, Node, Receiver, Sender
from kvferry._tensor import view
from kvferry._transfer import LATER, ErrorCode, Incoming, Outgoing, Report, State, TransferError

__all__ = [
    "LATER",
    "Coordinator",
    "ErrorCode",
    "Incoming",
    "KvCache",
    "Node",
    "Outgoing",
    "Pages",
    "Receiver",
    "Report",
    "Sender",
    "State",
    "TransferError",
    "__version__",
    "check_indices",
    "copy",
    "gather",
    "scatter",
    "view",
]

_ucx.offer_wheel_as_fallback()
