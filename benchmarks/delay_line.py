#!/usr/bin/env python3
"""Runs a command while every packet to 127.0.0.1 takes half of a round trip to arrive.

It needs no netem: the packets are routed into a TUN device, held here, and written back. That takes
cores of its own, so judge a rate beside that of bare sockets in the same run. It rewrites the
routing rules, so it is only for a new network namespace, such as the one that shaped-link makes.
"""

import argparse
import fcntl
import os
import struct
import subprocess
import sys
import time
from queue import SimpleQueue
from threading import Thread

# Packets, each with the time at which it is due.
Line = SimpleQueue[tuple[float, bytes]]

DEVICE = "delay0"
# What comes out of the device is delivered, and all else to that address goes in.
ROUTING = f"""
link set {DEVICE} mtu 65520 txqueuelen 10000 up
route add 127.0.0.1 dev {DEVICE} src 127.0.0.1 table 100
rule add priority 1 iif {DEVICE} lookup local
rule add priority 2 lookup 100
rule add priority 3 lookup local
rule delete priority 0
"""


def open_device() -> int:
    set_interface, set_offload = 0x400454CA, 0x400454D0
    tun, no_protocol_header, offload_header, checksums = 0x1, 0x1000, 0x4000, 0x1
    device = os.open("/dev/net/tun", os.O_RDWR)
    flags = tun | no_protocol_header | offload_header
    fcntl.ioctl(device, set_interface, struct.pack("16sH22x", DEVICE.encode(), flags))
    # As on loopback and on a NIC, the CPU then sums no checksums.
    fcntl.ioctl(device, set_offload, checksums)
    for name, value in {"route_localnet": "1", "accept_local": "1", "rp_filter": "0"}.items():
        for scope in ("all", DEVICE):
            with open(f"/proc/sys/net/ipv4/conf/{scope}/{name}", "w") as setting:
                setting.write(value)
    subprocess.run(["ip", "-batch", "-"], input=ROUTING, text=True, check=True)
    return device


def hold(device: int, delay_s: float, line: Line) -> None:
    while True:
        packet = os.read(device, 65536)
        line.put((time.monotonic() + delay_s, packet))


def release(device: int, line: Line) -> None:
    while True:
        due_s, packet = line.get()
        if (early_s := due_s - time.monotonic()) > 0:
            time.sleep(early_s)
        os.write(device, packet)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("round_trip_ms", type=float)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    addresses = subprocess.check_output(["ip", "-oneline", "address", "show", "scope", "global"])
    if addresses:
        sys.exit("this network namespace is in use; run this in a new one")
    try:
        device = open_device()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot route through a TUN device: {error}")
    line: Line = SimpleQueue()
    Thread(target=hold, args=(device, options.round_trip_ms / 2000, line), daemon=True).start()
    Thread(target=release, args=(device, line), daemon=True).start()
    sys.exit(subprocess.call(options.command))


if __name__ == "__main__":
    main()
