"""What KvCache and view accept, and what they refuse."""

import array
import gc
import weakref

import numpy as np
import pytest
import torch

import kvferry as kf
from cluster import WAIT_S, failure_of

PAGED = "kv page token head dim"


class Foreign:
    """A tensor that offers DLPack and nothing else."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


def layer(*shape, dtype=torch.float16):
    return torch.zeros(shape or (2, 4, 8, 2, 16), dtype=dtype)


def move(cluster, source, target, slots=range(8)):
    cluster.sender(source).send("request", slots)
    incoming = cluster.receiver(target).receive("request", slots)
    incoming.wait(WAIT_S)
    return incoming


def as_raw_view(tensor, dtype):
    return kf.view(tensor.data_ptr(), tensor.shape, tensor.stride(), dtype, tensor.device, tensor)


def test_every_dtype_has_one_name_whatever_describes_it(cluster, device):
    names = ["bfloat16", "float16", "float32", "float64", "int8", "uint8", "int32", "bool"]
    names += ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float4_e2m1fn_x2"]
    describers = {
        "dlpack": lambda t, name: Foreign(t),
        "view by name": as_raw_view,
        "view by dtype": lambda t, name: as_raw_view(t, t.dtype),
    }
    sources, targets, pairs = {}, {}, []
    for name in names:
        for way, describe in describers.items():
            source = torch.randint(2, (8, 32), dtype=torch.uint8, device=device)
            target = torch.full_like(source, 7)
            dtype = getattr(torch, name)
            sources[f"{name} {way}"] = source.view(dtype)[:, 1:]
            targets[f"{name} {way}"] = describe(target.view(dtype)[:, 1:], name)
            pairs.append((source, target, dtype.itemsize))
    move(
        cluster,
        kf.KvCache(sources, "slot dim", format="any"),
        kf.KvCache(targets, "slot dim", format="any"),
    )
    for source, target, skipped in pairs:
        assert torch.equal(target[:, skipped:], source[:, skipped:])
        assert (target[:, :skipped] == 7).all()


def test_numpy_meets_torch_and_raw_views(cluster):
    source = np.arange(8 * 6, dtype=np.float16).reshape(8, 6)
    tensor, by_type, by_dtype = torch.zeros(8, 6).half(), source * 0, source * 0
    targets = [
        tensor,
        kf.view(by_type.ctypes.data, (8, 6), None, np.float16, "cpu"),
        kf.view(by_dtype.ctypes.data, (8, 6), (6, 1), source.dtype, "cpu"),
    ]
    move(cluster, kf.KvCache([source] * 3, "slot dim"), kf.KvCache(targets, "slot dim"))
    for target in (tensor.numpy(), by_type, by_dtype):
        assert np.array_equal(target, source)


def test_negative_and_unaligned_strides_are_followed(cluster):
    source = np.arange(8 * 3 * 4, dtype=np.int16).reshape(8, 3, 4)
    records = np.zeros(8, dtype=[("tag", "u1"), ("row", "i2", (3, 4))])
    caches = (kf.KvCache(t, "slot head dim") for t in (source[::-1, ::-1], records["row"]))
    move(cluster, *caches)
    assert np.array_equal(records["row"], source[::-1, ::-1])
    assert not records["tag"].any()


def test_tensors_that_require_grad_are_taken(cluster, device):
    source, target = (torch.nn.Parameter(torch.randn(8, 4, device=device)) for _ in range(2))
    move(cluster, kf.KvCache(source, "slot dim"), kf.KvCache(target, "slot dim"))
    assert torch.equal(source, target)


@pytest.mark.gpu
def test_pinned_memory_is_host_memory(cluster):
    source, target = torch.randn(2, 8, 4, device="cuda"), torch.zeros(2, 8, 4).pin_memory()
    layers = [target[0], Foreign(target[1])]
    slots = torch.arange(8).pin_memory()
    move(cluster, kf.KvCache(source, "layer slot dim"), kf.KvCache(layers, "slot dim"), slots)
    assert torch.equal(source.cpu(), target)


def read_only_array():
    return np.frombuffer(bytes(range(32)), dtype=np.uint8).reshape(8, 4)


@pytest.mark.parametrize(
    "tensor",
    [
        read_only_array(),
        Foreign(read_only_array()),
        torch.arange(4, dtype=torch.uint8).expand(8, 4),
    ],
    ids=["numpy", "dlpack", "broadcast"],
)
def test_what_cannot_be_written_can_only_be_sent(cluster, tensor):
    cache, target = kf.KvCache(tensor, "slot dim", format="any"), np.zeros((8, 4), np.uint8)
    with pytest.raises(ValueError, match="read-only"):
        cluster.receiver(cache)
    move(cluster, cache, kf.KvCache(target, "slot dim", format="any"))
    assert np.array_equal(target, np.from_dlpack(tensor))


def test_layers_match_by_number_and_may_lack_a_part(cluster):
    source, target = torch.randn(4, 8, 4), torch.zeros(4, 8, 4)
    sent = {"a": [source[0], source[1], source[2]], "b": [None, source[3], torch.empty(0)]}
    held = {"b": (None, None, target[3]), "a": (target[2], target[0], target[1]), "c": [None] * 3}
    move(
        cluster,
        kf.KvCache(sent, "slot dim"),
        kf.KvCache(held, "slot dim", layer_ids=np.array([2, 0, 1])),
    )
    assert torch.equal(source, target)


def test_a_kv_axis_in_a_dict_makes_k_and_v(cluster):
    source, extra = torch.randn(2, 8, 4), torch.randn(8, 1)
    target = {"k": torch.zeros(8, 4), "v": torch.zeros(8, 4), "extra": torch.zeros(8, 1)}
    axes = {"attention": "kv slot dim", "extra": "slot dim"}
    move(
        cluster,
        kf.KvCache({"attention": source, "extra": extra}, axes),
        kf.KvCache(target, "slot dim"),
    )
    assert all(map(torch.equal, target.values(), [*source, extra]))


def test_one_total_heads_leaves_parts_without_heads_replicated(cluster):
    keys, index = torch.randn(8, 2, 4), torch.randn(8, 4)
    axes = {"k": "slot head dim", "index": "slot dim"}
    for rank in range(2):
        tensors = {"k": keys[:, rank : rank + 1], "index": index}
        cache = kf.KvCache(tensors, axes, tp_rank=rank, tp_size=2, total_heads=2)
        cluster.sender(cache, instance="prefill").send("request", range(8))
    target = {"k": torch.zeros_like(keys), "index": torch.zeros_like(index)}
    cluster.receiver(kf.KvCache(target, axes)).receive("request", range(8)).wait(WAIT_S)
    assert torch.equal(target["k"], keys)
    assert torch.equal(target["index"], index)


def test_a_buffer_keeps_its_dtype(cluster):
    buffer = memoryview(array.array("h", range(32))).cast("B").cast("h", (8, 4))
    cluster.sender(kf.KvCache(buffer, "slot dim")).send("request", range(8))
    receiver = cluster.receiver(kf.KvCache(layer(8, 4), "slot dim"))
    assert "sends int16" in str(failure_of(receiver.receive("request", range(8))))


@pytest.mark.parametrize(
    ("tensors", "axes", "options", "message"),
    [
        (layer(), "kv block token head dim", {}, "unknown axis 'block'"),
        (layer(), "kv page page head dim", {}, "'page' is repeated"),
        (layer(), "kv page token dim head", {}, "last axis"),
        (layer(), "", {}, "last axis"),
        (layer(), "kv page slot head dim", {}, "or else `slot`"),
        (layer(4, 16), "page dim", {}, "or else `slot`"),
        (layer(), "page token head dim", {}, r"shape \(2, 4, 8, 2, 16\).* 4 dimensions"),
        (layer(), "page kv token head dim", {}, "size 2"),
        (layer().transpose(3, 4), PAGED, {}, "not contiguous"),
        ([layer()], "layer page token head dim", {}, "no `layer` axis"),
        ([layer(), layer(2, 4, 8, 2, 8)], PAGED, {}, "layers of part 'kv' differ"),
        ([layer(), layer(dtype=torch.bfloat16)], PAGED, {}, "float16 .* bfloat16"),
        ([], PAGED, {}, "at least one tensor"),
        ({}, PAGED, {}, "at least one tensor"),
        ([None, layer(0)], PAGED, {}, "at least one tensor"),
        (["text"], PAGED, {}, "DLPack tensor, not str"),
        (None, PAGED, {}, "DLPack tensor, not NoneType"),
        (torch.zeros(4, 4, device="meta"), "slot dim", {}, "not 'meta'"),
        (torch.zeros(4, 4, dtype=torch.complex64).conj(), "slot dim", {}, "conjugated"),
        (np.zeros((4, 4), object), "slot dim", {}, "unsupported dtype 'object'"),
        (np.zeros((4, 4), ">f4"), "slot dim", {}, "unsupported dtype '>f4'"),
        ({"k": [layer(4, 4)], "v": []}, "slot dim", {}, "different numbers of layers"),
        ({"k": layer(4, 4)}, {"v": "slot dim"}, {}, "axes names part 'v'"),
        ({"k": layer(4, 4)}, {}, {}, "no entry for part 'k'"),
        ({"kv": layer(), "k": layer(4, 4)}, {"kv": PAGED, "k": "slot dim"}, {}, "twice"),
        (layer(4, 4), "slot dim", {"total_heads": 8}, "no `head` axis"),
        (layer(), PAGED, {"total_heads": {"q": 8}}, "total_heads names part 'q'"),
        (layer(), PAGED, {"total_heads": 8, "tp_size": 2}, "has 2 heads.* holds 4"),
        (layer(), PAGED, {"total_heads": 0}, "total_heads must be at least 1"),
        (layer(), PAGED, {"tp_rank": 2, "tp_size": 2}, "tp_rank 2"),
        (layer(), PAGED, {"tp_size": 2**40}, "tp_size must be at most"),
        (layer(), PAGED, {"first_layer": -1}, "first_layer must be at least 0"),
        (layer(), PAGED, {"first_layer": 4, "total_layers": 4}, "layer 4 is out of range"),
        (layer(), PAGED, {"first_layer": 1, "layer_ids": [1]}, "not both"),
        (layer(), PAGED, {"layer_ids": [0, 1]}, "2 entries for 1 layers"),
        ([layer(), layer()], PAGED, {"layer_ids": [3, 3]}, "repeats a layer"),
        (kf.view(64, (10**12, 4, 4), None, "int8", "cpu"), "layer slot dim", {}, "layers"),
        (
            [layer(4, 4), kf.view(64, (4, 4), None, "float16", "cuda:1")],
            "slot dim",
            {},
            "cpu and cuda:1",
        ),
    ],
)
def test_a_wrong_description_is_refused_by_its_cause(tensors, axes, options, message):
    with pytest.raises(ValueError, match=message):
        kf.KvCache(tensors, axes, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, (4, 4), None, "int8", "cpu"), "address"),
        ((64, (4, -4), None, "int8", "cpu"), "shape"),
        ((64, (4, 4), (1,), "int8", "cpu"), "strides has 1"),
        ((64, (4, 4), None, "bf16", "cpu"), "unsupported dtype 'bf16'.*bfloat16"),
        ((64, (4, 4), None, "int8", "gpu"), "not 'gpu'"),
    ],
)
def test_a_wrong_view_is_refused_by_its_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        kf.view(*arguments)


@pytest.mark.parametrize(
    "describe",
    [lambda t: t, Foreign, lambda t: as_raw_view(t, t.dtype)],
    ids=["torch", "dlpack", "view"],
)
def test_a_cache_keeps_its_tensors_alive_and_no_longer(describe):
    tensor = layer()
    alive = weakref.ref(tensor)
    cache = kf.KvCache([describe(tensor)], PAGED)
    del tensor
    gc.collect(0)
    assert alive() is not None
    del cache
    assert alive() is None
