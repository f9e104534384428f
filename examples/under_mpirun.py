"""A prefill and a decode instance, with one process for each tensor-parallel rank.

On one machine, from TP2 to TP4:

    kvferry coordinator --listen 127.0.0.1:7700 &
    mpirun -n 6 --oversubscribe python examples/under_mpirun.py --prefill-tp 2

On two, with KVFERRY_TOKEN_FILE naming the same token on both. On the first:

    kvferry coordinator --listen prefill-host:7700 &
    mpirun --host prefill-host:2,decode-host:4 -x KVFERRY_TOKEN_FILE \\
        python examples/under_mpirun.py --prefill-tp 2 \\
        --coordinator prefill-host:7700 --listen 0.0.0.0:0

mpirun only starts the processes, and kvferry makes no MPI call. With Slurm or torchrun, read the
rank from their variables. It needs NumPy.
"""

import argparse
import os
import sys
from typing import Any

import numpy as np

import kvferry as kf

LAYERS, TOKENS, HEADS, DIM = 4, 100, 8, 64


def share_of(tp_rank: int, tp_size: int) -> Any:
    """In place of a model, this rank's heads of numbers that every rank can make."""
    whole = np.random.default_rng(0).random((LAYERS, 2, TOKENS, HEADS, DIM), np.float32)
    first = tp_rank * HEADS // tp_size
    return whole[:, :, :, first : max(first + 1, (tp_rank + 1) * HEADS // tp_size)]


def describe(pool: Any, tp_rank: int, tp_size: int) -> kf.KvCache:
    axes = "layer kv slot head dim"
    return kf.KvCache(pool, axes, tp_rank=tp_rank, tp_size=tp_size, total_heads=HEADS)


def prefill(args: argparse.Namespace, tp_rank: int, tp_size: int) -> None:
    cache = describe(share_of(tp_rank, tp_size), tp_rank, tp_size)
    with kf.Sender(
        cache, args.coordinator, "demo", instance="prefill", listen=args.listen
    ) as sender:
        sender.send("request-1", range(TOKENS)).wait()


def decode(args: argparse.Namespace, tp_rank: int, tp_size: int) -> None:
    expected = share_of(tp_rank, tp_size)
    pool = np.zeros_like(expected)
    cache = describe(pool, tp_rank, tp_size)
    with kf.Receiver(
        cache, args.coordinator, "demo", instance="decode", listen=args.listen
    ) as receiver:
        incoming = receiver.receive("request-1", range(TOKENS))
        incoming.wait()
    if not np.array_equal(pool, expected):
        sys.exit(f"decode rank {tp_rank} holds wrong values")
    print(f"decode rank {tp_rank}: {pool.nbytes} bytes by {incoming.report.path}, all right")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--prefill-tp", type=int, default=1, help="the other ranks decode")
    parser.add_argument("--coordinator", default="127.0.0.1:7700", help="its address")
    parser.add_argument("--listen", default="127.0.0.1:0", help="where each node listens")
    args = parser.parse_args()
    rank, ranks = (int(os.environ.get(f"OMPI_COMM_WORLD_{name}", 0)) for name in ("RANK", "SIZE"))
    if not 0 < args.prefill_tp < ranks:
        parser.error("start this with mpirun, on more ranks than --prefill-tp")

    if rank < args.prefill_tp:
        prefill(args, rank, args.prefill_tp)
    else:
        decode(args, rank - args.prefill_tp, ranks - args.prefill_tp)


if __name__ == "__main__":
    main()
