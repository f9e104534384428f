"""The connector's half in each of vLLM's workers: starts transfers and reports their ends."""

import dataclasses
import logging
import time
from collections.abc import Mapping
from typing import NamedTuple

import kvferry as kf
from kvferry._serving import handover, logs, watch
from kvferry.vllm._adapters import Adapters
from kvferry.vllm._layout import Group
from kvferry.vllm._offers import Offers
from kvferry.vllm._orders import Load, News, Orders, Push
from kvferry.vllm._settings import Settings

_log = logging.getLogger("vllm.kvferry")

_PROBE_S = 0.5
# A fetch of what nobody holds waits until its deadline, so that is about what a prefill would take.
_FETCH_S, _FETCH_S_PER_TOKEN = 1.0, 0.0002


class Record(NamedTuple):
    """One rank's part in one transfer."""

    direction: str
    outcome: str
    payload_bytes: int = 0
    seconds: float = 0.0
    path: str = ""


@dataclasses.dataclass
class Loaded:
    """vLLM's request ids. A failed load is in `ended` too."""

    ended: set[str] = dataclasses.field(default_factory=set)
    failed: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass
class _Loading:
    load: Load
    transfer: kf.Incoming
    expected_payload: bytes
    started: float
    sender_lost: bool = False

    def accepts(self, payload: bytes | None) -> bool:
        return not self.load.tokens or handover.agree(self.expected_payload, payload)


class WorkerSide:
    """Belongs to the thread that runs the model. The bytes move on kvferry's own threads.

    The scheduler frees or uses blocks when every rank has reported, and stops at a second report.
    So each offer, and each load of some tokens, is reported once, when its slots are free.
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
        self._coordinator = settings.options.of_nodes["coordinator"]
        self._timeout_s = settings.timeout_s
        self._history_s = settings.history_s
        self._clears_blocks = clears_blocks
        # By transfer id.
        self._loads: dict[str, _Loading] = {}
        self._loaded = Loaded()
        self._reported_adapters: set[str] = set()
        self._records: list[Record] = []

        caches = {str(index): group.cache for index, group in groups.items()}
        logs.quieten(_log)
        kind = kf.Sender if not settings.receives else kf.Node if settings.sends else kf.Receiver
        self._node = node = kind(caches, model=model, **settings.options.of_node(rank))
        self._receiver = None if isinstance(node, kf.Sender) else node
        self._watch = None
        if self._receiver is not None:
            self._watch = watch.CoordinatorWatch(self._receiver, caches, _PROBE_S)
        self._offers = None
        if not isinstance(node, kf.Receiver):
            self._offers = Offers(node, groups, settings.timeout_s, self._payload)

    def close(self) -> None:
        self._node.close()

    def before_step(self, orders: Orders) -> None:
        if self._offers is not None:
            self._offers.before_step(orders.written, orders.writing)
            for push in orders.standing:
                self._offers.publish(push, self._history_s)

    def after_layer(self, name: str) -> None:
        if self._offers is not None:
            self._offers.after_layer(name)

    def after_step(self, orders: Orders) -> None:
        if self._offers is not None:
            self._offers.after_step(orders.writing)

    def start_loads(self, orders: Orders) -> None:
        for transfer_id in dict.fromkeys(orders.extensions):
            self._node.extend(transfer_id, self._timeout_s)
        for load in orders.loads:
            self._start(load)
        for transfer_id in orders.cancels:
            self._node.cancel(transfer_id)

    def take_loaded(self) -> Loaded:
        for transfer in self._node.poll() if self._offers or self._loads else ():
            if isinstance(transfer, kf.Outgoing):
                self._end_offer(transfer)
            elif not transfer.request_id.startswith(watch.PROBE_PREFIX):
                self._end_load(transfer)
        self._give_up_lost_senders()
        loaded, self._loaded = self._loaded, Loaded()
        return loaded

    def take_news(self) -> News:
        news = News(unknown_adapters=self._adapters.unknown - self._reported_adapters)
        if (offers := self._offers) is not None:
            while offers.refused:
                transfer_id, error = offers.refused.pop()
                self._note(transfer_id, Record("send", "refused"), error)
            news.ended_offers, offers.ended = offers.ended, []
        self._reported_adapters |= news.unknown_adapters
        return news

    def take_records(self) -> list[Record]:
        records, self._records = self._records, []
        return records

    def _payload(self, order: Push | Load) -> bytes:
        path = order.adapter_path
        adapter = "" if path is None else self._adapters.fingerprint(path)
        token = order.first_token if isinstance(order, Push) else None
        return handover.payload(order.digests, adapter, None if token is None else {"id": token})

    def _start(self, load: Load) -> None:
        assert self._receiver is not None
        if load.transfer_id in self._loads:
            cause = "an aborted request's load of the same offer has not ended yet"
            return self._report(load, Record("receive", "refused"), cause)
        if self._clears_blocks:
            for index, group in self._groups.items():
                group.clear_last_block(load.blocks[index], load.tokens)
        try:
            expected = self._payload(load) if load.tokens else b""
            slots = {
                str(index): group.slots(load.blocks[index], load.num_tokens, load.tokens)
                for index, group in self._groups.items()
            }
            if load.fetches:
                seconds = min(self._timeout_s, _FETCH_S + len(load.tokens) * _FETCH_S_PER_TOKEN)
                transfer = self._receiver.fetch(load.transfer_id, slots, timeout=seconds)
            else:
                transfer = self._receiver.receive(
                    load.transfer_id, slots, timeout=self._timeout_s, sender=load.sender
                )
            self._loads[load.transfer_id] = _Loading(load, transfer, expected, time.monotonic())
        except (ValueError, RuntimeError) as error:
            self._receiver.cancel(load.transfer_id)
            self._report(load, Record("receive", "refused"), error)

    def _end_offer(self, transfer: kf.Outgoing) -> None:
        assert self._offers is not None
        # A standing offer's cancel or timeout is its proper end.
        was_hand_over, refusal = self._offers.on_ended(transfer)
        if was_hand_over:
            record = _record("send", transfer)
            if refusal:
                record = record._replace(outcome="refused")
            self._note(transfer.request_id, record, refusal or transfer.error)

    def _end_load(self, transfer: kf.Incoming) -> None:
        loading = self._loads.pop(transfer.request_id)
        record = _record("receive", transfer)
        error: object = transfer.error
        if error is not None and loading.sender_lost:
            record = record._replace(outcome=kf.ErrorCode.PEER_LOST.value)
            error = watch.cause(self._coordinator)
        elif error is None and not loading.accepts(transfer.payload):
            record = record._replace(outcome="mismatch")
            error = "the prefill server was given another prompt, adapter or media"
        self._report(loading.load, record, error)

    def _give_up_lost_senders(self) -> None:
        """Of the loads that have no future if the coordinator is gone."""
        for loading in self._loads.values():
            load = loading.load
            if load.sender_hosts_coordinator or not (load.sender or loading.transfer.report.peer):
                assert self._watch is not None
                is_there = self._watch.finding_since(loading.started)
                if is_there is False and not loading.sender_lost:
                    loading.sender_lost = True
                    self._node.cancel(load.transfer_id)

    def _report(self, load: Load, record: Record, error: object) -> None:
        self._note(load.request_id, record, error)
        if load.tokens:
            self._loaded.ended.add(load.request_id)
            if error is not None:
                self._loaded.failed.add(load.request_id)

    def _note(self, name: str, record: Record, error: object) -> None:
        self._records.append(record)
        if error is not None:
            level = logging.DEBUG if record.outcome == "cancelled" else logging.WARNING
            _log.log(level, "Could not %s request %r: %s", record.direction, name, error)


def _record(direction: str, transfer: kf.Outgoing | kf.Incoming) -> Record:
    error, report = transfer.error, transfer.report
    outcome = "done" if error is None else error.code.value
    return Record(direction, outcome, report.payload_bytes, report.seconds, report.path)
