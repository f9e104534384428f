"""Moves a request by each transport named, with nothing but kvferry and the standard library.

Prints the paths that were taken and the files that the process has mapped, as JSON.
"""

import json
import os
import sys

import kvferry as kf


def hand_over(transport, coordinator):
    source, target = bytearray(os.urandom(1024)), bytearray(1024)
    caches = [kf.KvCache(memoryview(m).cast("H", (64, 8)), "slot dim") for m in (source, target)]
    request = os.urandom(8).hex()
    with (
        kf.Sender(caches[0], coordinator, "m", transport=transport) as sender,
        kf.Receiver(caches[1], coordinator, "m", transport=transport) as receiver,
    ):
        sender.send(request, list(range(64)))
        incoming = receiver.receive(request, tuple(range(64)))
        incoming.wait(30)
        assert source == target

        # An exception of the engine's must find its way through the C++ runtime.
        try:
            sender.send("other", [64])
        except ValueError:
            return incoming.report.path
        raise AssertionError("a slot beyond the pool was accepted")


def mapped_files():
    with open("/proc/self/maps") as maps:
        return sorted({line[line.index("/") : -1] for line in maps if "/" in line})


if __name__ == "__main__":
    with kf.Coordinator() as own:
        paths = [hand_over(transport, own.address) for transport in sys.argv[1:]]
    print(json.dumps({"paths": paths, "files": mapped_files()}))
