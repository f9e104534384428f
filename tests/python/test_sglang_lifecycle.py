"""SGLang's life of a request, through the public API alone.

The first half is a transfer back end with SGLang's interface, which sees only addresses and page
numbers. The second stands in for the schedulers that drive it.
"""

import ctypes
import dataclasses
import enum
import random
import struct

import numpy as np
import pytest

import kvferry as kf
from cluster import until
from oracle import Pool, ranks
from shapes import MHA, mamba2, plain

PAGE = 8
ATTENTION_LAYERS, MAMBA_LAYERS = (1, 3), (0, 2)
HEADS, HEAD_DIM, MAMBA_GROUPS = 8, 32, 2
AUX = struct.Struct("qq")  # the room and the first token


class KVPoll(enum.IntEnum):
    Failed = 0
    Bootstrapping = 1
    WaitingForInput = 2
    Transferring = 3
    Success = 4


@dataclasses.dataclass
class KVArgs:
    engine_rank: int
    tp_size: int
    device: str
    pages: int
    kv_data_ptrs: list
    kv_item_len: int
    aux_data_ptr: int
    state_slots: int
    state_sections: dict
    """By name: (dtype, an address per layer, elements per slot, heads, elements per head)."""


def describe(args):
    place = {"tp_rank": args.engine_rank, "tp_size": args.tp_size, "total_layers": 4}
    shape = (args.pages, PAGE, args.kv_item_len // (PAGE * HEAD_DIM * 2), HEAD_DIM)
    views = [kf.view(p, shape, None, "bfloat16", args.device) for p in args.kv_data_ptrs]
    attention = {"k": views[: len(views) // 2], "v": views[len(views) // 2 :]}
    state = {
        name: [
            kf.view(p, (args.state_slots, heads, dim), (stride, dim, 1), dtype, args.device)
            for p in pointers
        ]
        for name, (dtype, pointers, stride, heads, dim) in args.state_sections.items()
    }
    state_heads = {"b": MAMBA_GROUPS, "c": MAMBA_GROUPS}
    return {
        "kv": kf.KvCache(
            attention, "page token head dim", total_heads=HEADS, layer_ids=ATTENTION_LAYERS, **place
        ),
        "state": kf.KvCache(
            state, "slot head dim", total_heads=state_heads, layer_ids=MAMBA_LAYERS, **place
        ),
    }


def slots_of(pages):
    return (np.asarray(pages, np.int32)[:, None] * PAGE + np.arange(PAGE, dtype=np.int32)).ravel()


def conclusion(transfer):
    ends = {kf.State.PENDING: None, kf.State.DONE: KVPoll.Success}
    return ends.get(transfer.state, KVPoll.Failed)


class KVSender:
    def __init__(self, node, args, room):
        self.args, self.outgoing = args, node.open(str(room), payload=kf.LATER)
        self.sent_pages = 0

    def poll(self):
        if (end := conclusion(self.outgoing)) is not None:
            return end
        if self.outgoing.skip_tokens is None:
            return KVPoll.Bootstrapping
        return KVPoll.Transferring if self.sent_pages else KVPoll.WaitingForInput

    def pop_decode_prefix_len(self):
        self.prefix = self.outgoing.skip_tokens["kv"]
        return self.prefix

    def init(self, num_kv_indices, aux_index):
        self.pages, self.aux_index = num_kv_indices, aux_index

    def send(self, kv_indices, state_indices=None):
        first_token = self.prefix + self.sent_pages * PAGE
        self.outgoing.push(slots_of(kv_indices), first_token=first_token, group="kv")
        self.sent_pages += len(kv_indices)
        if self.sent_pages == self.pages:
            self.outgoing.push(state_indices, group="state")
            row = ctypes.string_at(self.args.aux_data_ptr + self.aux_index * AUX.size, AUX.size)
            self.outgoing.finish(payload=row)

    def abort(self):
        self.outgoing.cancel()

    def failure_exception(self):
        raise self.outgoing.error


class KVReceiver:
    def __init__(self, node, args, room):
        self.node, self.args, self.room = node, args, str(room)
        self.incoming, self.aborted = None, False

    def send_metadata(self, kv_indices, aux_index, state_indices, decode_prefix_len):
        self.aux_index = aux_index
        slots = np.concatenate([np.zeros(decode_prefix_len, np.int32), slots_of(kv_indices)])
        self.incoming = self.node.receive(
            self.room, {"kv": slots, "state": state_indices}, skip_tokens={"kv": decode_prefix_len}
        )

    def poll(self):
        if self.incoming is None:
            return KVPoll.Failed if self.aborted else KVPoll.WaitingForInput
        end = conclusion(self.incoming)
        if end is KVPoll.Success:
            row = self.args.aux_data_ptr + self.aux_index * AUX.size
            ctypes.memmove(row, self.incoming.payload, AUX.size)
        return KVPoll.Transferring if end is None else end

    def abort(self):
        self.aborted = True
        self.node.cancel(self.room)


class Rank:
    """One scheduler process: its pools, and the back end's node."""

    def __init__(self, start, name, place):
        self.kv = Pool(plain(MHA), dataclasses.replace(place, layers=ATTENTION_LAYERS))
        self.state = Pool(mamba2(), dataclasses.replace(place, layers=MAMBA_LAYERS, page_size=1))
        self.aux = np.zeros((place.pages, 2), np.int64)
        buffers = self.kv.tensors["parts"]["k"] + self.kv.tensors["parts"]["v"]
        self.args = KVArgs(
            engine_rank=place.tp_rank,
            tp_size=place.tp_size,
            device=place.device,
            pages=place.pages,
            kv_data_ptrs=[buffer.data_ptr() for buffer in buffers],
            kv_item_len=buffers[0][0].nbytes,
            aux_data_ptr=self.aux.ctypes.data,
            state_slots=place.pages,
            state_sections=self._state_sections(**self.state.tensors),
        )
        self.node = start(describe(self.args), instance=name)

    @staticmethod
    def _state_sections(conv, ssm, H, X, G, N, **_):
        x, b, c = conv.split([X, G * N, G * N], dim=2)
        return {
            name: (t.dtype, [layer.data_ptr() for layer in t], t.stride(1), n, t[0, 0].numel() // n)
            for name, t, n in [("x", x, H), ("b", b, G), ("c", c, G), ("ssm", ssm, H)]
        }


class Replica:
    """Its ranks allocate alike. Freed pages are the first to be handed out again."""

    def __init__(self, start, name, tp_size, device):
        places = ranks(tp_size, page_size=PAGE, pages=40, total_layers=4, device=device)
        self.ranks = [Rank(start, name, place) for place in places]
        self.free = random.Random(name).sample(range(40), 40)

    def allocate(self, count):
        return [self.free.pop() for _ in range(count)]


class Request:
    """One request on both schedulers. One page number also names its state and aux row."""

    def __init__(self, room, prefill, decode, pages, cached_pages=0):
        self.room, self.prefill, self.decode = room, prefill, decode
        self.pages, self.cached_pages = pages, cached_pages
        self.receivers = [KVReceiver(rank.node, rank.args, room) for rank in decode.ranks]
        self.senders = [KVSender(rank.node, rank.args, room) for rank in prefill.ranks]
        self.source, self.target = [], []

    def reserve(self):
        self.target = self.decode.allocate(self.pages - self.cached_pages + 1)
        row, *pages = self.target
        for receiver in self.receivers:
            receiver.send_metadata(np.array(pages), row, [row], self.cached_pages * PAGE)

    def start_prefill(self):
        until(lambda: status(self.senders) is KVPoll.WaitingForInput)
        self.source = self.prefill.allocate(self.pages + 1)
        row, *pages = self.source
        for rank, sender in zip(self.prefill.ranks, self.senders, strict=True):
            assert sender.pop_decode_prefix_len() == self.cached_pages * PAGE
            sender.init(self.pages - self.cached_pages, row)
            rank.kv.write(self.room, slots_of(pages))
        self.unsent = pages[self.cached_pages :]

    def send_chunk(self, pages):
        chunk, self.unsent = self.unsent[:pages], self.unsent[pages:]
        row = self.source[0]
        for rank, sender in zip(self.prefill.ranks, self.senders, strict=True):
            if not self.unsent:
                rank.state.write(self.room, [row])
                rank.aux[row] = self.room, 1000 + self.room
            sender.send(np.array(chunk, np.int32), None if self.unsent else [row])

    def succeed(self):
        until(lambda: status(self.receivers) == status(self.senders) == KVPoll.Success)
        row, *pages = self.target
        for rank in self.decode.ranks:
            assert rank.aux[row].tolist() == [self.room, 1000 + self.room]
            rank.kv.expect(self.room, [*[-1] * (self.cached_pages * PAGE), *slots_of(pages)])
            rank.state.expect(self.room, [row])
        self.prefill.free += self.source

    def fail(self):
        """A rank frees its pages the moment it sees the failure, and another request fills them."""
        for rank, receiver in zip(self.decode.ranks, self.receivers, strict=True):
            until(lambda receiver=receiver: receiver.poll() is KVPoll.Failed)
            rank.kv.write("successor", slots_of(self.target[1:]))
            rank.state.write("successor", self.target[:1])
        for sender in self.senders:
            until(lambda sender=sender: sender.poll() is KVPoll.Failed)
            with pytest.raises(kf.TransferError) as raised:
                sender.failure_exception()
            assert raised.value.code is kf.ErrorCode.CANCELLED
        self.prefill.free += self.source
        self.decode.free += self.target


def status(ranks):
    return min(rank.poll() for rank in ranks)


def test_two_replicas_a_side_serve_prefix_hits_and_aborts(cluster, device):
    p0, p1 = (Replica(cluster.sender, f"prefill-{n}", tp, device) for n, tp in enumerate([2, 1]))
    d0, d1 = (Replica(cluster.receiver, f"decode-{n}", tp, device) for n, tp in enumerate([4, 2]))

    # Every pairing at once, in chunks: no hit, two partial hits, and a hit on the whole prompt.
    requests = [
        Request(1, p0, d0, pages=5),
        Request(2, p0, d1, pages=6, cached_pages=2),
        Request(3, p1, d0, pages=4, cached_pages=3),
        Request(4, p1, d1, pages=3, cached_pages=3),
    ]
    for request in requests:
        assert status(request.senders) is KVPoll.Bootstrapping
        request.reserve()
    for request in requests:
        request.start_prefill()
    prefilling = requests
    while prefilling:
        for request in prefilling:
            assert status(request.receivers) is KVPoll.Transferring
            request.send_chunk(2)
        prefilling = [request for request in prefilling if request.unsent]
    for request in requests:
        request.succeed()

    # One rank of either side aborts: before reserving, before prefill, and between chunks.
    steps = [Request.reserve, Request.start_prefill, lambda request: request.send_chunk(2)]
    cases = [(side, done) for side in ("senders", "receivers") for done in (0, 1, 3)]
    for room, (side, steps_done) in enumerate(cases, start=10):
        request = Request(room, p0, (d0, d1)[room % 2], pages=5, cached_pages=1)
        for step in steps[:steps_done]:
            step(request)
        getattr(request, side)[-1].abort()
        if steps_done == 0:
            request.reserve()
        request.fail()

    # The pages of the aborted requests serve the next ones.
    for room, decode in enumerate([d0, d1], start=20):
        request = Request(room, p0, decode, pages=3)
        request.reserve()
        request.start_prefill()
        request.send_chunk(3)
        request.succeed()

    for replica in (p0, p1, d0, d1):
        for rank in replica.ranks:
            rank.kv.check()
            rank.state.check()
            assert kf.State.PENDING not in {transfer.state for transfer in rank.node.poll()}
