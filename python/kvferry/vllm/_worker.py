"""The connector's half in each of vLLM's workers: starts transfers and reports their ends."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import kvferry as kf
from kvferry.vllm import _ticket
from kvferry.vllm._adapters import Adapters
from kvferry.vllm._layout import Group
from kvferry.vllm._orders import HandOver, Orders
from kvferry.vllm._settings import Settings

_log = logging.getLogger("vllm.kvferry")


class Record(NamedTuple):
    """One rank's part in one transfer."""

    direction: str
    outcome: str
    payload_bytes: int
    seconds: float


@dataclasses.dataclass
class Ended:
    """vLLM's request ids. A failed load is in `received` too."""

    sent: set[str] = dataclasses.field(default_factory=set)
    received: set[str] = dataclasses.field(default_factory=set)
    failed: set[str] = dataclasses.field(default_factory=set)


class WorkerSide:
    """Belongs to the thread that runs the model. The bytes move on kvferry's own threads.

    vLLM frees or uses a request's blocks when every rank has reported it, and stops at a second
    report. So each offer, and each load of some tokens, is reported once, when its slots are free.
    """

    def __init__(
        self,
        groups: Mapping[int, Group],
        settings: Settings,
        model: str,
        adapters: Adapters,
        rank: int,
        clears_blocks: bool,
    ) -> None:
        """
        Args:
            model: The tag that a peer must have too.
            rank: Among all the workers of the server.
            clears_blocks: Blocks change hands between groups of different dtypes, so what a load
                leaves of one could read as NaN. vLLM does not zero the blocks that are loaded.
        """
        self._groups = groups
        self._adapters = adapters
        self._timeout_s = settings.timeout_s
        self._clears_blocks = clears_blocks
        # By transfer id.
        self._offers: dict[str, HandOver] = {}
        self._loads: dict[str, tuple[HandOver, bytes]] = {}
        self._ended = Ended()
        self._records: list[Record] = []

        caches = {str(index): group.cache for index, group in groups.items()}
        kind = kf.Sender if not settings.receives else kf.Node if settings.sends else kf.Receiver
        self._node = node = kind(caches, model=model, **settings.options_of_node(rank))
        self._sender = None if isinstance(node, kf.Receiver) else node
        self._receiver = None if isinstance(node, kf.Sender) else node

    def close(self) -> None:
        self._node.close()

    def start_offers(self, orders: Orders) -> None:
        if self._sender is None:
            return
        for offer in orders.offers:
            try:
                self._sender.send(
                    offer.transfer_id,
                    self._slots(offer),
                    timeout=self._timeout_s,
                    payload=self._payload(offer),
                )
                self._offers[offer.transfer_id] = offer
            except (ValueError, RuntimeError) as error:
                self._sender.cancel(offer.transfer_id)
                self._end_offer(offer, Record("send", "refused", 0, 0.0), error)

    def start_loads(self, orders: Orders) -> None:
        if self._receiver is None:
            return
        for transfer_id in dict.fromkeys(orders.extensions):
            self._receiver.extend(transfer_id, self._timeout_s)
        for load in orders.loads:
            if self._clears_blocks:
                for index, group in self._groups.items():
                    group.clear_last_block(load.blocks[index], load.tokens)
            try:
                expected = self._payload(load) if load.tokens else b""
                self._receiver.receive(load.transfer_id, self._slots(load), timeout=self._timeout_s)
                self._loads[load.transfer_id] = load, expected
            except (ValueError, RuntimeError) as error:
                self._receiver.cancel(load.transfer_id)
                self._end_load(load, Record("receive", "refused", 0, 0.0), error)
        for transfer_id in orders.cancels:
            self._receiver.cancel(transfer_id)

    def take_ended(self) -> Ended:
        for transfer in self._node.poll() if self._offers or self._loads else ():
            error: object = transfer.error
            if isinstance(transfer, kf.Outgoing):
                offer = self._offers.pop(transfer.request_id)
                self._end_offer(offer, _record("send", transfer), error)
                continue
            load, expected = self._loads.pop(transfer.request_id)
            record = _record("receive", transfer)
            if error is None and load.tokens and not _ticket.agree(expected, transfer.payload):
                record = record._replace(outcome="mismatch")
                error = "the prefill server was given another prompt, adapter or media"
            self._end_load(load, record, error)
        ended, self._ended = self._ended, Ended()
        return ended

    def take_records(self) -> list[Record]:
        records, self._records = self._records, []
        return records

    def _payload(self, hand_over: HandOver) -> bytes:
        path = hand_over.adapter_path
        adapter = "" if path is None else self._adapters.fingerprint(path)
        return _ticket.payload(hand_over.digests, adapter)

    def _slots(self, hand_over: HandOver) -> dict[str, Any]:
        return {
            str(index): group.slots(hand_over.blocks[index], hand_over.num_tokens, hand_over.tokens)
            for index, group in self._groups.items()
        }

    def _end_offer(self, offer: HandOver, record: Record, error: object) -> None:
        self._note(offer, record, error)
        self._ended.sent.add(offer.request_id)

    def _end_load(self, load: HandOver, record: Record, error: object) -> None:
        self._note(load, record, error)
        if load.tokens:
            self._ended.received.add(load.request_id)
            if error is not None:
                self._ended.failed.add(load.request_id)

    def _note(self, hand_over: HandOver, record: Record, error: object) -> None:
        self._records.append(record)
        if error is not None:
            level = logging.DEBUG if record.outcome == "cancelled" else logging.WARNING
            _log.log(
                level, "Could not %s request %r: %s", record.direction, hand_over.request_id, error
            )


def _record(direction: str, transfer: kf.Outgoing | kf.Incoming) -> Record:
    error, report = transfer.error, transfer.report
    outcome = "done" if error is None else error.code.value
    return Record(direction, outcome, report.payload_bytes, report.seconds)
