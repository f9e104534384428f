"""Times kvferry as Python sees it: how soon a call returns, and one long request alone.

    PYTHONPATH=build/default/python python benchmarks/calls.py [--device cpu] [--output FILE]

The sender and the receiver are two processes, and every byte is verified. The JSON is like that of
`kvferry bench`, so benchmarks/report.py reads it.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

import kvferry as kf

Row = dict[str, Any]

PAGE_SIZE = 16
LAYERS = 32
TIMEOUT_S = 120
# Long enough for the reservation to be in place, and for both engines to fall asleep.
PAUSE_S = 0.005


def slots_in(pages: torch.Tensor) -> torch.Tensor:
    return (pages[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()


FORMS: dict[str, Callable[[torch.Tensor], Any]] = {
    "Pages": lambda pages: kf.Pages(pages.tolist(), len(pages) * PAGE_SIZE),
    "an array": lambda pages: slots_in(pages).int(),
    "a list": lambda pages: slots_in(pages).tolist(),
}


@dataclass(frozen=True)
class Workload:
    shape: str
    heads: int
    head_size: int
    tokens: int
    requests: int
    device: str

    @property
    def request_bytes(self) -> int:
        return self.tokens * LAYERS * 2 * self.heads * self.head_size * 2

    def row(self, section: str, case: str, path: str, value: float, unit: str) -> Row:
        place = {"shape": self.shape, "page_size": PAGE_SIZE, "tokens": self.tokens, "path": path}
        return {"section": section, "case": case, **place, "value": value, "unit": unit}


class Pool:
    """One side's pages. A request's words are one random plane plus a number for each plane."""

    def __init__(self, work: Workload, *, sender: bool) -> None:
        self._work, self._sender = work, sender
        pages = work.tokens // PAGE_SIZE
        page = (PAGE_SIZE, work.heads, work.head_size // 4)
        self._words = torch.zeros(
            (LAYERS * 2, work.requests * pages, *page), dtype=torch.int64, device=work.device
        )
        seeded = torch.Generator().manual_seed(0)
        self._plane = torch.randint(1 << 62, (pages, *page), generator=seeded).to(work.device)
        layers = self._words.view(torch.bfloat16).unflatten(0, (LAYERS, 2))
        self.cache = kf.KvCache(layers, "layer kv page token head dim")

    def place(self, batch: int) -> torch.Tensor:
        """The shuffled pages of each request."""
        seeded = torch.Generator().manual_seed(2 * batch + self._sender)
        return torch.randperm(self._words.shape[1], generator=seeded).view(self._work.requests, -1)

    def fill(self, batch: int) -> None:
        for plane, pages, words in self._pieces(batch):
            plane[pages] = words
        if self._words.is_cuda:
            torch.cuda.synchronize()

    def verify(self, batch: int) -> None:
        if not all(torch.equal(plane[pages], words) for plane, pages, words in self._pieces(batch)):
            raise RuntimeError("the bytes that arrived differ from those sent")

    def _pieces(self, batch: int) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        for request, pages in enumerate(self.place(batch).to(self._work.device)):
            first = (batch * self._work.requests + request) * len(self._words)
            for number, plane in enumerate(self._words, first):
                yield plane, pages, self._plane + number


def play_sender(orders: Connection, work: Workload, coordinator: str) -> None:
    torch.set_num_threads(1)
    pool = Pool(work, sender=True)
    with kf.Sender(pool.cache, coordinator, work.shape, instance="prefill") as sender:
        for batch, form in iter(orders.recv, None):
            pool.fill(batch)
            requests = [FORMS[form](pages) for pages in pool.place(batch)]
            orders.send("filled")
            times = []
            while len(times) < len(requests):
                request_ids = orders.recv()
                time.sleep(PAUSE_S)
                transfers = []
                for request_id in request_ids:
                    called = time.perf_counter()
                    transfers.append(sender.send(request_id, requests[len(times)]))
                    times.append((called, time.perf_counter()))
                for transfer in transfers:
                    transfer.wait(TIMEOUT_S)
            orders.send(times)


@dataclass
class Medians:
    send_s: float
    receive_s: float
    # From `send` to the return of the receiver's `wait`.
    latency_s: float
    path: str


class Pair:
    """The receiver, in this process, and the line to the sender's."""

    def __init__(self, pool: Pool, receiver: kf.Receiver, orders: Connection) -> None:
        self._pool, self._receiver, self._orders = pool, receiver, orders
        self._batch = 0

    def move(self, form: str, sender: str | None = None, *, burst: bool = False) -> Medians:
        """Moves a pool's worth of requests, one at a time or all in a burst."""
        self._batch += 1
        self._orders.send((self._batch, form))
        requests = [FORMS[form](pages) for pages in self._pool.place(self._batch)]
        self._answer()
        receive_s, ends = [], []
        step = len(requests) if burst else 1
        for first in range(0, len(requests), step):
            transfers = []
            for number in range(first, first + step):
                request_id = f"{self._batch}-{number}"
                called = time.perf_counter()
                transfers.append(
                    self._receiver.receive(request_id, requests[number], sender=sender)
                )
                receive_s.append(time.perf_counter() - called)
            self._orders.send([transfer.request_id for transfer in transfers])
            for transfer in transfers:
                transfer.wait(TIMEOUT_S)
                ends.append(time.perf_counter())
        sends = self._answer()
        self._pool.verify(self._batch)
        return Medians(
            statistics.median(returned - called for called, returned in sends),
            statistics.median(receive_s),
            statistics.median(end - called for (called, _), end in zip(sends, ends, strict=True)),
            transfer.report.path,
        )

    def _answer(self) -> Any:
        if not self._orders.poll(TIMEOUT_S):
            raise RuntimeError(f"the sender did not answer within {TIMEOUT_S} s")
        return self._orders.recv()


@contextmanager
def connected(work: Workload) -> Iterator[Pair]:
    context = multiprocessing.get_context("spawn")
    orders, far_end = context.Pipe()
    with kf.Coordinator() as coordinator:
        arguments = (far_end, work, coordinator.address)
        sender = context.Process(target=play_sender, args=arguments, daemon=True)
        sender.start()
        far_end.close()
        try:
            pool = Pool(work, sender=False)
            with kf.Receiver(pool.cache, coordinator.address, work.shape) as receiver:
                pair = Pair(pool, receiver, orders)
                pair.move("Pages")
                yield pair
            orders.send(None)
            sender.join(TIMEOUT_S)
        finally:
            sender.kill()


def memcpy_rate(work: Workload) -> float:
    """The median of ten plain copies of one request's bytes, in GB/s."""
    source = torch.empty(work.request_bytes // 8, dtype=torch.int64, device=work.device).random_()
    destination = torch.zeros_like(source)

    def seconds() -> float:
        if not source.is_cuda:
            start = time.perf_counter()
            destination.numpy()[:] = source.numpy()
            return time.perf_counter() - start
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        destination.copy_(source)  # which keeps the GPU busy while the next is queued
        before.record()
        destination.copy_(source)
        after.record()
        after.synchronize()
        return float(before.elapsed_time(after)) / 1e3

    return work.request_bytes / statistics.median(seconds() for _ in range(10)) / 1e9


def time_lone_request(work: Workload) -> Iterator[Row]:
    on_gpu = work.device != "cpu"
    ceiling = {"name": "cudaMemcpyAsync" if on_gpu else "memcpy", "value": memcpy_rate(work)}
    with connected(work) as pair:
        for case, sender in (("alone", None), ("alone, sender named", "prefill")):
            medians = pair.move("Pages", sender)
            rate = work.request_bytes / medians.latency_s / 1e9
            row = work.row("python request", case, medians.path, rate, "GB/s")
            row |= {"baseline": ceiling, "ratio": rate / ceiling["value"]}
            if on_gpu:
                row["target"] = {"at_least": 0.7, "met": row["ratio"] >= 0.7}
            yield row


def time_calls(work: Workload) -> Iterator[Row]:
    with connected(work) as pair:
        for form, burst in [("Pages", True), *((form, False) for form in FORMS)]:
            medians = pair.move(form, burst=burst)
            for call, seconds in (("send", medians.send_s), ("receive", medians.receive_s)):
                case = f"{call}, {form}{', in a burst' * burst}"
                row = work.row("python call", case, medians.path, seconds * 1e6, "us")
                if form == "Pages":
                    row["target"] = {"at_most": 25, "met": row["value"] <= 25}
                yield row


def hardware(device: str) -> Row:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": cpu[1] if cpu else "an unnamed CPU",
        "cores": len(os.sched_getaffinity(0)),
        "gpu": None if device == "cpu" else torch.cuda.get_device_name(),
    }


def describe(row: Row) -> str:
    line = f"{row['case']:<28}{row['tokens']:>7} tokens  {row['path']:<12}"
    line += f"{row['value']:9.1f} {row['unit']}"
    if baseline := row.get("baseline"):
        line += f"  {row['ratio']:.2f} of {baseline['name']}'s {baseline['value']:.1f}"
    if target := row.get("target"):
        line += "  met" if target["met"] else "  MISSED"
    return line


def whole_pages(text: str) -> int:
    if int(text) <= 0 or int(text) % PAGE_SIZE:
        raise argparse.ArgumentTypeError(f"{text} is not a positive multiple of {PAGE_SIZE}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--device", choices=devices, default=devices[0])
    parser.add_argument("--tokens", type=whole_pages, help="in place of 8,192 and 32,768")
    parser.add_argument("--output", type=Path, help="a JSON file to write")
    options = parser.parse_args()
    torch.set_num_threads(1)

    device, tokens = options.device, options.tokens
    report = {"hardware": hardware(device), "measurements": [], "errors": []}
    print(*filter(None, map(report["hardware"].get, ("gpu", "cpu"))), sep=", ")
    long = Workload("llama3-8b", 8, 128, tokens or 8192, 3 if device == "cpu" else 11, device)
    narrow = Workload("narrow", 1, 8, tokens or 32768, 21, device)
    for rows in (time_lone_request(long), time_calls(narrow)):
        for row in rows:
            print(describe(row), flush=True)
            report["measurements"].append(row)
            if options.output:
                options.output.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
