"""Dtypes and scales that change in flight, against torch on the CPU."""

import itertools
import math

import pytest
import torch

import kvferry as kf
from cluster import WAIT_S, failure_of

DTYPES = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)
AXES = "layer page token head dim"
SOURCE_SCALES, SCALES = [1.0, 0.37, 3.0, 1e-3], [1.0, 0.011, 3.0, 517.0]


def every_value(dtype, dim):
    """Each layer has all bit patterns, on the first 256 slots and more."""
    shape = (4, 4096 // dim + 1, 8, 2, dim)
    bits = torch.arange(math.prod(shape), dtype=torch.int32)
    return bits.to(torch.int16 if dtype.itemsize == 2 else torch.int8).view(dtype).view(shape)


def converted(source, dtype):
    def by_layer(scales):
        return torch.tensor(scales).view(-1, 1, 1, 1, 1)

    largest = torch.finfo(dtype).max
    values = source.float() * by_layer(SOURCE_SCALES) / by_layer(SCALES)
    result = values.clamp(-largest, largest).to(dtype)
    if dtype == source.dtype:  # layers with equal scales are copied
        result.view(torch.uint8)[::2] = source.view(torch.uint8)[::2]
    return result


def assert_same_bits(actual, expected):
    nan = expected.float().isnan()
    assert torch.equal(actual.float().isnan(), nan)
    bits = torch.int16 if actual.dtype.itemsize == 2 else torch.int8
    assert torch.equal(actual.view(bits)[~nan], expected.view(bits)[~nan])


def hand_over(cluster, devices, dtypes, dim, **options):
    source = every_value(dtypes[0], dim)
    # Heads before tokens, and pages in reverse.
    target = torch.zeros(4, source.shape[1], 2, 8, dim, dtype=dtypes[1], device=devices[1])
    indexer = torch.randint(256, (*source.shape[:3], 5), dtype=torch.int32)
    indexers = indexer.to(devices[0]), torch.zeros_like(indexer, device=devices[1])
    pools = source.to(devices[0]), target.transpose(2, 3)
    caches = [
        kf.KvCache({"k": k, "i": i}, {"k": AXES, "i": "layer page token dim"}, scales={"k": scales})
        for k, i, scales in zip(pools, indexers, (SOURCE_SCALES, SCALES), strict=True)
    ]
    pages, request = range(source.shape[1]), f"{dtypes}"
    with (
        cluster.sender(caches[0], **options) as sender,
        cluster.receiver(caches[1], convert=True, **options) as receiver,
    ):
        sender.send(request, kf.Pages(pages, 8 * len(pages)))
        incoming = receiver.receive(request, kf.Pages(pages[::-1], 8 * len(pages)))
        incoming.wait(WAIT_S)
    arrived = pools[1].cpu().view(torch.uint8).flip(1).view(dtypes[1])
    assert_same_bits(arrived, converted(source, dtypes[1]))
    assert torch.equal(indexers[1].cpu().flip(1), indexer)
    narrower = min(dtype.itemsize for dtype in dtypes)
    assert incoming.report.payload_bytes == source.numel() * narrower + indexer.nbytes


@pytest.mark.parametrize("dim", [128, 7])
def test_every_value_of_every_dtype_becomes_what_torch_makes_it(cluster, device, dim):
    for dtypes in itertools.product(DTYPES, repeat=2):
        hand_over(cluster, (device, device), dtypes, dim, transport="tcp")


def test_it_narrows_and_widens_on_every_way(cluster, devices, way):
    for dtypes in (DTYPES[::2], DTYPES[2::-2], DTYPES[:2]):
        hand_over(cluster, devices, dtypes, 128, **way)


def cache_of(dtype, **options):
    return kf.KvCache(torch.zeros(3, 2, 8, 16, dtype=dtype), "layer kv slot dim", **options)


@pytest.mark.parametrize(
    ("sent", "held", "convert", "words"),
    [
        ({}, {"scales": 1.0}, False, "dtype differs.*convert=True"),
        ({"format": "a"}, {"format": "a"}, True, "dtype differs.*FP8 that has scales"),
    ],
)
def test_without_leave_or_scales_nothing_is_converted(cluster, sent, held, convert, words):
    cluster.sender(cache_of(torch.bfloat16, **sent)).send("r", [0])
    receiver = cluster.receiver(cache_of(torch.float8_e4m3fn, **held), convert=convert)
    with pytest.raises(kf.TransferError, match=words):
        receiver.receive("r", [0]).wait(WAIT_S)


def test_unlike_scales_are_a_mismatch_that_names_the_layer(cluster):
    sent = cache_of(torch.uint8, scales=0.5)
    held = cache_of(torch.uint8, scales={"k": 0.5, "v": torch.tensor([0.5, 0.5, 2])})
    cluster.sender(sent).send("r", [0])
    error = failure_of(cluster.receiver(held).receive("r", [0]))
    assert error.code is kf.ErrorCode.MISMATCH
    assert 'scale differs in layer 2 for part "v"' in str(error)
    with pytest.raises(ValueError, match='scales of part "v" differ'):
        kf.copy(sent, [0], held, [0])


@pytest.mark.parametrize(
    ("scales", "words"),
    [
        ({"k": 0}, "a scale of 0"),
        ({"k": [1, -2, 1]}, "a scale of -2"),
        ({"v": math.inf}, "a scale of inf"),
        ({"v": math.nan}, "a scale of nan"),
        ({"k": [1, 1]}, "has 2 scales"),
        ({"k": []}, "is empty"),
        ({"q": 1}, "names part 'q'"),
    ],
)
def test_bad_scales_are_refused(scales, words):
    with pytest.raises(ValueError, match=words):
        cache_of(torch.float8_e4m3fn, scales=scales)
