"""The workers' records, as lines of vLLM's log and as its Prometheus metrics."""

import collections
import statistics
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvferry.vllm._worker import Record

_SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


def _records_in(data: dict[str, Any]) -> list[Record]:
    # They reach the front end as lists.
    return [Record(*fields) for fields in data.get("records", ())]


class Stats(KVConnectorStats):
    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data.get("records")

    def aggregate(self, other: "Stats") -> "Stats":
        self.data.setdefault("records", []).extend(other.data.get("records", ()))
        return self

    def reduce(self) -> dict[str, int | float | str]:
        records = _records_in(self.data)
        summary: dict[str, int | float | str] = dict(
            sorted(collections.Counter(f"{r.direction}_{r.outcome}" for r in records).items())
        )
        for direction in ("send", "receive"):
            if done := [r for r in records if (r.direction, r.outcome) == (direction, "done")]:
                median_s = statistics.median(r.seconds for r in done)
                summary[f"{direction}_mib"] = round(sum(r.payload_bytes for r in done) / 2**20, 3)
                summary[f"{direction}_median_ms"] = round(1000 * median_s, 3)
                if paths := sorted({r.path for r in done if r.path}):
                    summary[f"{direction}_path"] = "+".join(paths)
        return summary


class Metrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._transfers = self._counter_cls(
            name="vllm:kvferry_transfers",
            documentation="Transfers that have ended, counted on each rank.",
            labelnames=[*self._labelnames, "direction", "outcome"],
        )
        self._bytes = self._counter_cls(
            name="vllm:kvferry_bytes",
            documentation="Bytes of KV cache moved by transfers that succeeded.",
            labelnames=[*self._labelnames, "direction", "path"],
        )
        self._seconds = self._histogram_cls(
            name="vllm:kvferry_transfer_seconds",
            documentation="Time from the offer or the reservation to a transfer's success.",
            labelnames=[*self._labelnames, "direction", "path"],
            buckets=_SECONDS_BUCKETS,
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for record in _records_in(transfer_stats_data):
            labels = (*self.per_engine_labelvalues[engine_idx], record.direction)
            self._transfers.labels(*labels, record.outcome).inc()
            if record.outcome == "done":
                self._bytes.labels(*labels, record.path).inc(record.payload_bytes)
                self._seconds.labels(*labels, record.path).observe(record.seconds)
