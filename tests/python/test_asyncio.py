"""Awaiting transfers."""

import asyncio
import concurrent.futures
import threading

import pytest

import kvferry as kf
from cluster import WAIT_S


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, WAIT_S))


async def hand_over(pair, number):
    request, slots = f"request-{number}", [number]
    pair.prepare(request, slots, slots)
    await asyncio.gather(pair.receiver.receive(request, slots), pair.sender.send(request, slots))


def test_many_transfers_are_awaited_without_threads_and_count_as_reported(pair):
    async def main():
        threads = threading.active_count()
        await asyncio.gather(*(hand_over(pair, number) for number in range(100)))
        assert threading.active_count() <= threads

    run(main())
    assert pair.receiver.poll() == pair.sender.poll() == []


def test_loops_on_several_threads_share_a_node(pair):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: run(hand_over(pair, number)), range(12)))


def test_every_waiter_gets_the_failure_even_after_the_end(pair):
    async def main():
        incoming = pair.receiver.receive("request", [0])
        waiters = [asyncio.ensure_future(incoming) for _ in range(2)]
        asyncio.get_running_loop().call_later(0.01, pair.receiver.close)
        for waiter in (*waiters, incoming):
            with pytest.raises(kf.TransferError) as raised:
                await waiter
            assert raised.value.code is kf.ErrorCode.CANCELLED

    run(main())


def test_a_timeout_leaves_the_transfer_pending_for_another_loop(pair):
    pair.prepare("request", [0], [0])
    incoming = pair.receiver.receive("request", [0])
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(incoming, 0.01))
    assert incoming.state is kf.State.PENDING
    pair.sender.send("request", [0])
    run(incoming)


def test_the_loop_sleeps_while_it_waits(pair):
    class CountingLoop(asyncio.SelectorEventLoop):
        turns = 0

        def _run_once(self):
            self.turns += 1
            super()._run_once()

    loop = CountingLoop()
    with pytest.raises(kf.TransferError):
        loop.run_until_complete(pair.receiver.receive("request", [0], timeout=0.5))
    loop.close()
    assert 0 < loop.turns < 8
