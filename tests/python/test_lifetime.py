"""Closing, garbage collection, signals and interpreter exit. These run in programs of their own."""

import gc
import signal
import subprocess
import sys
import textwrap
import types
import weakref

import pytest
import torch

import kvferry as kf
from cluster import WAIT_S, claimed_slots
from kvferry._lifetime import Lifetime

PRELUDE = """
import gc, itertools, os, signal, sys, threading, time, weakref
import kvferry as kf

class Memory(bytearray):
    pass

def new_cache(memory=None):
    return kf.KvCache(memoryview(memory or Memory(1024)).cast("H", (64, 8)), "slot dim")

def start(node_type, cache=None):
    return node_type(cache or new_cache(), coordinator.address, "m", staging_bytes=1 << 20)

coordinator = kf.Coordinator()
"""


def run(program):
    result = subprocess.run(
        [sys.executable, "-X", "dev", "-c", PRELUDE + textwrap.dedent(program)],
        capture_output=True,
        text=True,
        timeout=60,
    )
    complaints = [line for line in result.stderr.splitlines() if "cancelled" not in line]
    assert (result.returncode, complaints) == (0, [])
    return result.stdout


def test_close_cancels_what_is_pending_and_refuses_more(pair):
    with pair.receiver as receiver:
        incoming = receiver.receive("request", range(8))
    assert (incoming.state, claimed_slots(pair.target.cache)) == (kf.State.CANCELLED, 0)
    assert receiver.poll() == [incoming]
    receiver.close()
    with pytest.raises(ValueError, match="closed"):
        receiver.receive("another", range(8))


def test_a_transfer_needs_neither_torch_nor_numpy():
    assert run("""
        source, target = Memory(os.urandom(1024)), Memory(1024)
        outgoing = start(kf.Sender, new_cache(source)).send("request", range(64))
        start(kf.Receiver, new_cache(target)).receive("request", range(64)).wait(20)
        print(source == target, {"torch", "numpy", "libucx"} & set(sys.modules))
    """).split() == ["True", "set()"]


def test_memory_lives_until_the_last_user_goes_in_any_order():
    run("""
        gc.disable()
        for order in itertools.permutations(["cache", "receiver", "incoming"]):
            memory = Memory(1024)
            alive = weakref.ref(memory)
            held = {"cache": new_cache(memory)}
            held["receiver"] = start(kf.Receiver, held["cache"])
            held["incoming"] = held["receiver"].receive(repr(order), range(8))
            ledger = held["cache"]._native
            del memory
            for name in order:
                assert alive() is not None
                assert ledger.claimed_slots == (8 if held.keys() - {"cache"} else 0)
                del held[name]
            assert alive() is None and ledger.claimed_slots == 0
    """)


def test_in_a_cycle_the_engine_stops_before_the_owner_frees_its_memory():
    assert run("""
        import ctypes

        class Worker:
            def __init__(self):
                self.memory = ctypes.create_string_buffer(1024)
                pool = kf.view(ctypes.addressof(self.memory), (64, 8), None, "int16", "cpu", self)
                self.receiver = start(kf.Receiver, kf.KvCache(pool, "slot dim"))
                self.incoming = self.receiver.receive("request", range(8))

            def __del__(self):
                print(self.incoming.state.name)

        Worker()
        gc.collect()
        print("collected")
    """).split() == ["CANCELLED", "collected"]


@pytest.mark.parametrize("in_a_cycle", [False, True])
@pytest.mark.parametrize("lent", [False, True])
def test_memory_is_kept_for_good_only_if_closing_finds_it_still_lent(lent, in_a_cycle):
    native = types.SimpleNamespace(still_lends_pools=False)
    native.close = lambda: setattr(native, "still_lends_pools", lent)
    memory = torch.zeros(1)
    # The collector clears weak references even to what it then finds alive.
    witness = memory.witness = b"held by the memory" * 2
    references = sys.getrefcount(witness)
    lifetime = Lifetime(native, memory)
    if in_a_cycle:
        memory.lifetime = lifetime
    del memory, lifetime
    gc.collect()
    assert sys.getrefcount(witness) == references - (not lent)


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [False, True])
def test_a_pool_outlives_its_sender_only_while_a_frozen_receiver_maps_it(cluster, frozen):
    program = f"""
        import sys, torch, kvferry as kf
        cache = kf.KvCache(torch.zeros(64, 16, device="cuda"), "slot dim")
        receiver = kf.Receiver(cache, "{cluster.coordinator.address}", "m")
        receiver.receive("request", range(64), timeout=120).wait()
        sys.stdin.read()
    """
    pool = torch.ones(64, 16, device="cuda")
    alive = weakref.ref(pool)
    sender = kf.Sender(kf.KvCache(pool, "slot dim"), cluster.coordinator.address, "m")
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as receiver:
        try:
            outgoing = sender.send("request", range(64), timeout=3 * WAIT_S)
            outgoing.wait()
            assert outgoing.report.path == "mapped/gpu"
            if frozen:
                receiver.send_signal(signal.SIGSTOP)
            del pool, sender, outgoing
            assert (alive() is not None) == frozen
        finally:
            receiver.kill()


def test_exit_is_quiet_with_transfers_pending_and_daemon_threads_waiting():
    run("""
        sender, receiver = start(kf.Sender), start(kf.Receiver)
        outgoing = sender.open("request", 8)
        incoming = receiver.receive("request", range(8))
        outgoing.push(range(4))

        def wait_for_ever(timeout):
            while True:
                try:
                    incoming.wait(timeout)
                except (TimeoutError, kf.TransferError):
                    pass

        for timeout in (None, 0.001, 0):
            threading.Thread(target=wait_for_ever, args=[timeout], daemon=True).start()
        time.sleep(0.05)
    """)


def test_the_log_of_the_last_moment_reaches_a_handler():
    assert "cancelled at exit" in run("""
        import logging

        logging.basicConfig(level=logging.INFO, stream=sys.stdout)
        incoming = start(kf.Receiver).receive("cancelled at exit", [])
    """)


def test_ctrl_c_interrupts_a_wait_and_other_threads_run_meanwhile():
    assert run("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        incoming = start(kf.Receiver).receive("request", range(8))
        for wait in (incoming.wait, lambda: incoming.wait_layer(0, timeout=30)):
            try:
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                wait()
            except KeyboardInterrupt:
                print(incoming.state.name)
    """).split() == ["PENDING", "PENDING"]


def test_a_forked_child_exits_without_disturbing_its_parent():
    run("""
        import warnings

        warnings.simplefilter("ignore", DeprecationWarning)
        sender, receiver = start(kf.Sender), start(kf.Receiver)
        incoming = receiver.receive("request", range(8))
        if (child := os.fork()) == 0:
            signal.alarm(20)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        sender.send("request", range(8))
        incoming.wait(20)
    """)
