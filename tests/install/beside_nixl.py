"""Lets the libraries named, `kvferry` and `nixl`, move bytes over UCX in turn, in one process.

Prints the files that the process has mapped, as JSON.
"""

import json
import os
import sys
import time

import numpy as np


def kvferry_turns():
    from hand_over import hand_over

    import kvferry as kf

    with kf.Coordinator() as coordinator:
        while True:
            assert hand_over("ucx", coordinator.address).startswith("ucx/")
            yield


def nixl_turns():
    # The package `nixl` would import torch first, and NIXL does not load after conda-forge's.
    from nixl_cu13 import nixl_agent

    writer, owner = nixl_agent("writer"), nixl_agent("owner")
    source, target = np.zeros((2, 1 << 20), np.uint8)
    for agent, memory in ((writer, source), (owner, target)):
        agent.register_memory([(memory.ctypes.data, memory.size, 0, "")], "DRAM")
    writer.add_remote_agent(owner.get_agent_metadata())
    ends = [writer.get_xfer_descs([(m.ctypes.data, m.size, 0)], "DRAM") for m in (source, target)]
    while True:
        source[:] = np.random.default_rng().integers(0, 256, source.size, np.uint8)
        write = writer.initialize_xfer("WRITE", *ends, "owner", b"written")
        writer.transfer(write)
        deadline = time.monotonic() + 30
        while not owner.get_new_notifs():
            assert writer.check_xfer_state(write) != "ERR"
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert np.array_equal(source, target)
        yield


if __name__ == "__main__":
    turns = {"kvferry": kvferry_turns(), "nixl": nixl_turns()}
    for name in sys.argv[1:]:
        next(turns[name])

    from hand_over import mapped_files

    print(json.dumps(mapped_files()), flush=True)
    for turn in turns.values():
        turn.close()
    # On Debian 12, NIXL's copy of libnl crashes at exit, also in a process without kvferry.
    os._exit(0)
