"""A bad call names its cause and writes nothing. A bad index never leaves its buffer."""

import inspect

import pytest
import torch

import kvferry as kf
from kvferry.ops import ArgumentError, flashinfer, lmcache, paged, sglang, sglang_hicache, vllm
from ops.twins import BUFFER, CACHE, INDEX, Table, Twins, places

SLOTS = 12


def valid_call(t, function, slots=(3, 5)):
    """Copies rows 0 and 1 of `rows` to `slots` of a pool, where K and V are [3, 4, 2, 8]."""
    rows, pools = t.buffer(BUFFER, 2, 2, 2, 8), t.buffer(CACHE, 2, 3, 4, 2, 8)
    low, high, one = t.indices([0, 1]), t.indices(slots), t.indices([2])
    (k, v), flat = pools, pools.flatten(1, 2)
    tables = Table(list(rows)), Table(list(pools))
    device = "cuda" if t.memories[CACHE] == "cuda" else "cpu"
    page_table = t.indices([0, 1, 2]), t.indices([0, 3]), one
    head_major = k.transpose(1, 2), v.transpose(1, 2)
    pairs = t.indices([[0, slots[0]], [1, slots[1]]])
    kv = rows[0], flat[0], rows[1], flat[1], low, high
    arguments = {
        sglang.transfer_kv_per_layer: (*kv, "kernel", 1, 16),
        sglang.transfer_kv_all_layer_mla: (rows, flat, low, high, "direct", 1, 16, 2, 32, 192),
        sglang.set_kv_buffer_prefix_valid_tiled: (*rows, k, v, high, one, *[32] * 4, 2, 32),
        sglang.copy_all_layer_kv_cache_tiled: (tables[1], t.indices([32, 32]), high, low, 2),
        sglang_hicache.transfer_kv_per_layer_ph_lf: (*kv, 0, 32, 32, 1, 2),
        sglang_hicache.transfer_kv_all_layer_mla: (*tables, low, high, 32, 2),
        sglang_hicache.transfer_kv_direct: (list(rows), list(flat), low, high, 1),
        sglang_hicache.transfer_kv_all_layer_direct_lf_pf: (
            *(list(rows), list(flat[:, :, None, None]), low, high, 1),
        ),
        lmcache.multi_layer_kv_transfer: (
            *(rows.view(2, 1, 2, 16), Table([pools]), high, device, SLOTS, 0, 1, 4),
        ),
        lmcache.single_layer_kv_transfer: (rows.flatten(2), pools, high, 0, 1),
        lmcache.reshape_and_cache_back_flash: (rows.view(2, 1, 2, 16), k, v, high, 0),
        lmcache.lmcache_memcpy_async: (t.actual(k).data_ptr(), t.actual(v).data_ptr(), 8, 0, 0, 16),
        flashinfer.append_paged_kv_cache: (*rows, t.indices([0, 0]), high, (k, v), *page_table),
        paged.reshape_and_cache: (*rows, *head_major, high),
        paged.reshape_and_cache_fp8: (*rows, *head_major, high, "auto"),
        paged.copy_blocks: ([flat[0]], [flat[1]], pairs),
        paged.swap_blocks: (rows[0], flat[0], pairs),
        vllm.reshape_and_cache_flash: (*rows, k, v, high, "auto", 1.0, 1.0),
        vllm.concat_and_cache_mla: (*rows[0].unbind(1), k.flatten(2), high, "auto", 1.0),
        vllm.swap_blocks: (rows[0], flat[0], 32, pairs),
    }[function]
    bound = inspect.signature(function).bind(*t.actual(arguments))
    return dict(bound.arguments), rows, flat


def half(tensor):
    return tensor.view(torch.float16)


def shorter(tensor):
    return tensor[:1]


def narrower(tensor):
    return tensor[..., :4]


BAD_ARGUMENTS = {
    sglang.transfer_kv_per_layer: [
        ("dst_v", half),
        ("dst_k", lambda tensor: tensor[0, 0]),
        ("src_indices", shorter),
        ("dst_indices", torch.Tensor.float),
        ("src_k", lambda tensor: tensor.to("meta")),
        ("src_v", torch.Tensor.to_sparse),
        ("item_size", -1),
        ("item_size", 2**70),
        ("block_quota", 0),
    ],
    sglang.transfer_kv_all_layer_mla: [
        ("dst", narrower),
        ("dst", lambda tensor: tensor[:, :, :1].expand(2, SLOTS, 2, 8)),
        ("src", torch.Tensor.flatten),
        ("page_size", 0),
        ("page_size", 3),
        ("num_layers", 3),
    ],
    sglang.set_kv_buffer_prefix_valid_tiled: [
        ("block_size", 3),
        ("dst_v_row_stride", 8),
        ("src_k_row_stride", -32),
        ("ROW_BYTES", -1),
    ],
    sglang.copy_all_layer_kv_cache_tiled: [
        ("strides", shorter),
        ("data_ptrs", lambda tensor: tensor.view(torch.float64)),
        ("num_locs", 3),
    ],
    sglang_hicache.transfer_kv_per_layer_ph_lf: [
        ("head_num", 3),
        ("src_layout_dim", 16),
        ("layer_id", -1),
        ("page_size", 0),
    ],
    sglang_hicache.transfer_kv_all_layer_mla: [("dst_layers", shorter), ("num_layers", 1)],
    sglang_hicache.transfer_kv_direct: [("dst_layers", shorter)],
    sglang_hicache.transfer_kv_all_layer_direct_lf_pf: [("src_ptrs", shorter), ("page_size", 2)],
    lmcache.multi_layer_kv_transfer: [
        ("key_value", shorter),
        ("key_value_ptrs", lambda tensor: tensor[:0]),
        ("slot_mapping", shorter),
        ("page_buffer_size", 0),
        ("direction", 2),
        ("engine_kv_format", 4),
        ("engine_kv_format", 8),
        ("block_size", 0),
        ("skip_prefix_n_tokens", -1),
    ],
    lmcache.single_layer_kv_transfer: [
        ("lmc_key_value_cache", narrower),
        ("lmc_key_value_cache", lambda tensor: tensor[:, :1]),
        ("lmc_key_value_cache", torch.Tensor.float),
        ("vllm_key_value_cache", shorter),
        ("engine_kv_format", 12),
    ],
    lmcache.reshape_and_cache_back_flash: [("layer_idx", 1), ("value_cache", narrower)],
    lmcache.lmcache_memcpy_async: [
        ("host_buffer_alignments", 0),
        ("host_buffer_alignments", 24),
        ("nbytes", -1),
        ("dest", 0),
    ],
    flashinfer.append_paged_kv_cache: [
        ("append_key", half),
        ("append_value", shorter),
        ("positions", shorter),
        ("kv_indptr", shorter),
        ("kv_indices", torch.Tensor.float),
        ("paged_kv_cache", lambda pair: pair[0]),
    ],
    paged.reshape_and_cache: [
        ("value_cache", narrower),
        ("value_cache", lambda tensor: tensor[:, :, :2]),
        ("key", lambda tensor: tensor.to(torch.complex64)),
        ("slot_mapping", shorter),
    ],
    paged.reshape_and_cache_fp8: [("kv_cache_dtype", "fp4"), ("kv_cache_dtype", "fp8")],
    paged.copy_blocks: [("value_caches", []), ("block_mapping", torch.Tensor.flatten)],
    paged.swap_blocks: [("dst", narrower), ("block_mapping", torch.Tensor.float)],
    vllm.reshape_and_cache_flash: [
        ("value", shorter),
        ("key", torch.Tensor.flatten),
        ("key_cache", half),
        ("value_cache", narrower),
        ("value_cache", lambda tensor: tensor[:, :2]),
        ("slot_mapping", lambda tensor: tensor[None]),
        ("kv_cache_dtype", "nvfp4"),
        ("kv_cache_dtype", "fp8"),
    ],
    vllm.concat_and_cache_mla: [
        ("k_pe", shorter),
        ("k_pe", half),
        ("kv_cache", narrower),
        ("slot_mapping", torch.Tensor.float),
        ("kv_cache_dtype", "nvfp4_ds_mla"),
    ],
    vllm.swap_blocks: [
        ("block_size_in_bytes", 0),
        ("dst", lambda tensor: tensor[0, 0]),
        ("block_mapping", torch.Tensor.flatten),
    ],
}


@pytest.mark.parametrize("place", places("cpu", "cuda"))
@pytest.mark.parametrize(
    ("function", "name", "change"),
    [(function, *row) for function, rows in BAD_ARGUMENTS.items() for row in rows],
)
def test_a_bad_argument_is_named_and_nothing_is_written(function, name, change, place):
    t = Twins(place, plain=True)
    arguments, _, _ = valid_call(t, function)
    arguments[name] = change(arguments[name]) if callable(change) else change
    with pytest.raises(ArgumentError, match=rf"\b{name}\b"):
        function(**arguments)
    t.check()


@pytest.mark.parametrize(
    "scale", [torch.ones(3), torch.ones(2).double(), torch.ones(4)[::2], torch.ones(1).expand(2)]
)
def test_a_scale_is_one_float_or_one_for_each_head(scale):
    new, cache = torch.ones(1, 2, 8), torch.zeros(2, 1, 1, 2, 8, dtype=torch.uint8)
    with pytest.raises(ArgumentError, match="v_scale"):
        vllm.reshape_and_cache_flash(new, new, *cache, torch.tensor([0]), "fp8", 1.0, scale)
    assert not cache.any()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("kv_c", narrower),
        ("kv_c", torch.Tensor.float),
        ("kv_c", lambda tensor: tensor[:, :1].expand(1, 512)),
        ("k_pe", narrower),
        ("kv_cache", lambda tensor: tensor[..., :528]),
        ("kv_cache", lambda tensor: tensor.repeat(1, 1, 2)[..., ::2]),
    ],
)
def test_deepseeks_fp8_rows_have_one_shape(name, change):
    tensors = {
        "kv_c": torch.ones(1, 512).bfloat16(),
        "k_pe": torch.ones(1, 64).bfloat16(),
        "kv_cache": torch.zeros(1, 1, 656, dtype=torch.uint8),
    }
    tensors[name] = change(tensors[name])
    with pytest.raises(ArgumentError, match=name):
        vllm.concat_and_cache_mla(*tensors.values(), torch.tensor([0]), "fp8_ds_mla", 1.0)
    assert not tensors["kv_cache"].any()


def test_errors_have_the_types_that_upstream_raises():
    t = Twins("cpu", plain=True)
    assert issubclass(ArgumentError, RuntimeError)
    assert issubclass(ArgumentError, ValueError)
    for function, name, value, error in [
        (sglang.transfer_kv_per_layer, "io_backend", "dma", ValueError),
        (sglang.transfer_kv_per_layer, "src_k", None, TypeError),
        (sglang.transfer_kv_per_layer, "item_size", 1.5, TypeError),
        (paged.copy_blocks, "key_caches", [3], TypeError),
        (paged.reshape_and_cache, "k_scale", "one", TypeError),
        (flashinfer.append_paged_kv_cache, "paged_kv_cache", [], KeyError),
        (flashinfer.append_paged_kv_cache, "kv_layout", "DHN", KeyError),
    ]:
        with pytest.raises(error, match=name):
            function(**valid_call(t, function)[0] | {name: value})
    t.check()


READ_ON_HOST = [
    sglang.transfer_kv_all_layer_mla,
    sglang_hicache.transfer_kv_direct,
    sglang_hicache.transfer_kv_all_layer_direct_lf_pf,
    vllm.swap_blocks,
    paged.copy_blocks,
    paged.swap_blocks,
]
NEVER_NEGATIVE = [
    sglang.transfer_kv_per_layer,
    sglang.set_kv_buffer_prefix_valid_tiled,
    sglang_hicache.transfer_kv_per_layer_ph_lf,
    flashinfer.append_paged_kv_cache,
]
SKIPPING = [
    lmcache.multi_layer_kv_transfer,
    lmcache.single_layer_kv_transfer,
    lmcache.reshape_and_cache_back_flash,
    paged.reshape_and_cache,
    paged.reshape_and_cache_fp8,
    vllm.reshape_and_cache_flash,
    vllm.concat_and_cache_mla,
]


def expect_refusal(t, function, arguments, *, at_call):
    if at_call:
        with pytest.raises(IndexError):
            function(**arguments)
    else:
        function(**arguments)
        with pytest.raises(IndexError, match="cuda:0"):
            kf.check_indices()
    t.check()


@pytest.mark.parametrize("place", places("cpu", "cuda"))
@pytest.mark.parametrize(
    ("function", "slot"),
    [(f, s) for f in READ_ON_HOST + NEVER_NEGATIVE + SKIPPING for s in (SLOTS, 2**31 - 1)]
    + [
        (f, -1)
        for f in [*NEVER_NEGATIVE, *READ_ON_HOST[:4], sglang_hicache.transfer_kv_all_layer_mla]
    ]
    + [(f, -SLOTS - 1) for f in READ_ON_HOST[4:]],
)
def test_an_index_out_of_range_is_reported_and_touches_nothing(function, slot, place):
    t = Twins(place, plain=True)
    arguments, rows, pools = valid_call(t, function, slots=(3, slot))
    at_call = place == "cpu" or function in READ_ON_HOST
    if not at_call:
        parts = slice(1 if function is vllm.concat_and_cache_mla else 2)
        pools[parts, 3] = rows[parts, 0]
    expect_refusal(t, function, arguments, at_call=at_call)


@pytest.mark.parametrize("place", places("cpu", "cuda"))
@pytest.mark.parametrize("slot", [-1, 2**32 + 5])
@pytest.mark.parametrize("count", [2, 3000])
def test_the_move_refuses_what_can_be_no_slot(count, slot, place):
    t = Twins(place, plain=True)
    arguments, _, pools = valid_call(t, sglang.copy_all_layer_kv_cache_tiled)
    arguments["tgt_loc_ptr"] = t.actual(t.indices([3, slot] + [7] * (count - 2), torch.int64))
    arguments["src_loc_ptr"] = t.actual(t.indices([0, 1] + [7] * (count - 2)))
    arguments["num_locs"] = count
    if place != "cpu":
        pools[:, 3] = pools[:, 0]
    expect_refusal(t, sglang.copy_all_layer_kv_cache_tiled, arguments, at_call=place == "cpu")


@pytest.mark.parametrize("place", places("cpu", "cuda"))
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("batch_indices", [1, -1]),
        ("kv_indices", [3, -1, 0]),
        ("kv_indptr", [3, 9]),
        ("kv_indptr", [-2, 3]),
        ("kv_indptr", [0, 0]),
    ],
)
def test_a_broken_page_table_touches_nothing(name, values, place):
    t = Twins(place, plain=True)
    arguments, _, _ = valid_call(t, flashinfer.append_paged_kv_cache)
    arguments[name] = t.actual(t.indices(values))
    expect_refusal(t, flashinfer.append_paged_kv_cache, arguments, at_call=place == "cpu")


@pytest.mark.parametrize("place", places("cpu", "cuda"))
@pytest.mark.parametrize(
    ("first_page", "first_output", "length"), [(1, 0, 5), (-1, 0, 1), (0, 4, 5), (0, -1, 1)]
)
def test_an_expansion_stays_within_both_arrays(first_page, first_output, length, place):
    t = Twins(place)
    tensors = {
        "block_sparse_indices": t.indices([7, 9]),
        "block_sparse_indptr": t.indices([first_page, 2]),
        "vector_sparse_offsets": t.buffer(INDEX, 8, dtype=torch.int32),
        "vector_sparse_indptr": t.indices([first_output, 8]),
        "kv_lens": t.indices([length]),
    }
    arguments = {name: t.actual(tensor) for name, tensor in tensors.items()}
    arguments |= {"stride_block": 4, "stride_n": 1, "block_size": 4}
    expand = flashinfer.block_sparse_indices_to_vector_sparse_offsets
    expect_refusal(t, expand, arguments, at_call=place == "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (sglang.transfer_kv_per_layer, "src_k"),
        (lmcache.multi_layer_kv_transfer, "key_value"),
        (flashinfer.append_paged_kv_cache, "append_key"),
        (paged.reshape_and_cache, "key"),
    ],
)
def test_a_kernel_refuses_pageable_memory(function, name):
    t = Twins("pageable", plain=True)
    with pytest.raises(ArgumentError, match=f"{name} is in pageable host memory"):
        function(**valid_call(t, function)[0])
    t.check()


@pytest.mark.gpu
def test_a_table_on_the_host_may_point_into_the_gpu():
    t = Twins("host-indices", plain=True)
    arguments, rows, pools = valid_call(t, sglang_hicache.transfer_kv_all_layer_mla)
    pools[:, [3, 5]] = rows
    sglang_hicache.transfer_kv_all_layer_mla(**arguments)
    t.check()
