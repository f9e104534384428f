"""SGLang's `sgl_kernel.kvcacheio` with `io_backend`, and its two cache-move kernels.

Indices are token slots. Sizes and layer offsets count elements; `kvferry.ops.sglang_hicache` has
the later forms, which count bytes.
"""

from collections.abc import Mapping

from torch import Tensor

from kvferry.ops._library import operator, widened

__all__ = [
    "copy_all_layer_kv_cache_func",
    "copy_all_layer_kv_cache_tiled",
    "set_kv_buffer_prefix_valid_tiled",
    "transfer_kv_all_layer",
    "transfer_kv_all_layer_mla",
    "transfer_kv_per_layer",
    "transfer_kv_per_layer_mla",
]

_per_layer = operator("transfer_kv_per_layer")
_all_layer = operator("transfer_kv_all_layer")
_per_layer_mla = operator("transfer_kv_per_layer_mla")
_all_layer_mla = operator("transfer_kv_all_layer_mla")
_per_layer_direct = operator("transfer_kv_per_layer_direct")
_all_layer_direct = operator("transfer_kv_all_layer_direct")
_per_layer_mla_direct = operator("transfer_kv_per_layer_mla_direct")
_all_layer_mla_direct = operator("transfer_kv_all_layer_mla_direct")
_prefix_valid = operator("set_kv_buffer_prefix_valid_tiled")
_move = operator("copy_all_layer_kv_cache", follows_addresses=True)


def _is_direct(io_backend: str) -> bool:
    if io_backend not in ("kernel", "direct"):
        raise ValueError(f'io_backend must be "kernel" or "direct", not {io_backend!r}')
    return io_backend == "direct"


def transfer_kv_per_layer(
    src_k: Tensor, dst_k: Tensor, src_v: Tensor, dst_v: Tensor,
    src_indices: Tensor, dst_indices: Tensor,
    io_backend: str, page_size: int, item_size: int,
    block_quota: int = 2, num_warps_per_block: int = 32,
) -> None:  # fmt: skip
    """Copies K and V rows of one layer.

    "kernel" takes each index, with the buffers as flat arrays of `item_size` elements a slot, on
    at most `block_quota` multiprocessors. "direct" takes the first index of each `page_size`, and
    copies that many rows of dimension 0.
    """
    buffers = src_k, dst_k, src_v, dst_v
    if _is_direct(io_backend):
        _per_layer_direct(*buffers, widened(src_indices), widened(dst_indices), page_size)
    else:
        _per_layer(*buffers, src_indices, dst_indices, item_size, block_quota, num_warps_per_block)


def transfer_kv_all_layer(
    src_k: Tensor, dst_k: Tensor, src_v: Tensor, dst_v: Tensor,
    src_indices: Tensor, dst_indices: Tensor,
    io_backend: str, page_size: int, item_size: int,
    num_layers: int, src_layer_offset: int, dst_layer_offset: int,
    block_quota: int = 2, num_warps_per_block: int = 32,
) -> None:  # fmt: skip
    """As `transfer_kv_per_layer`, for layers an offset apart, or along dimension 0 if "direct"."""
    buffers = src_k, dst_k, src_v, dst_v
    if _is_direct(io_backend):
        indices = widened(src_indices), widened(dst_indices)
        _all_layer_direct(*buffers, *indices, page_size, num_layers)
    else:
        sizes = item_size, num_layers, src_layer_offset, dst_layer_offset
        _all_layer(*buffers, src_indices, dst_indices, *sizes, block_quota, num_warps_per_block)


def transfer_kv_per_layer_mla(
    src: Tensor, dst: Tensor, src_indices: Tensor, dst_indices: Tensor,
    io_backend: str, page_size: int, item_size: int,
    block_quota: int = 2, num_warps_per_block: int = 32,
) -> None:  # fmt: skip
    """As `transfer_kv_per_layer`, for one buffer."""
    if _is_direct(io_backend):
        _per_layer_mla_direct(src, dst, widened(src_indices), widened(dst_indices), page_size)
    else:
        budget = block_quota, num_warps_per_block
        _per_layer_mla(src, dst, src_indices, dst_indices, item_size, *budget)


def transfer_kv_all_layer_mla(
    src: Tensor, dst: Tensor, src_indices: Tensor, dst_indices: Tensor,
    io_backend: str, page_size: int, item_size: int,
    num_layers: int, src_layer_offset: int, dst_layer_offset: int,
    block_quota: int = 2, num_warps_per_block: int = 32,
) -> None:  # fmt: skip
    """As `transfer_kv_all_layer`, for one buffer."""
    if _is_direct(io_backend):
        indices = widened(src_indices), widened(dst_indices)
        _all_layer_mla_direct(src, dst, *indices, page_size, num_layers)
    else:
        sizes = item_size, num_layers, src_layer_offset, dst_layer_offset
        _all_layer_mla(src, dst, src_indices, dst_indices, *sizes, block_quota, num_warps_per_block)


def set_kv_buffer_prefix_valid_tiled(
    src_k_ptr: Tensor, src_v_ptr: Tensor, dst_k_ptr: Tensor, dst_v_ptr: Tensor,
    loc_2d_ptr: Tensor, commit_len_ptr: Tensor,
    src_k_row_stride: int, src_v_row_stride: int, dst_k_row_stride: int, dst_v_row_stride: int,
    block_size: int, ROW_BYTES: int, BYTES_PER_TILE: int = 0,
    *, num_warps: int = 0, num_stages: int = 0,
) -> None:  # fmt: skip
    """Stores the first `commit_len[b]` of each request's `block_size` rows at its `loc_2d[b]`.

    Strides are in bytes. Triton's tile and launch options are accepted and ignored.
    """
    buffers = src_k_ptr, src_v_ptr, dst_k_ptr, dst_v_ptr
    strides = src_k_row_stride, src_v_row_stride, dst_k_row_stride, dst_v_row_stride
    _prefix_valid(*buffers, loc_2d_ptr, commit_len_ptr, *strides, block_size, ROW_BYTES)


def copy_all_layer_kv_cache_tiled(
    data_ptrs: Tensor, strides: Tensor, tgt_loc_ptr: Tensor, src_loc_ptr: Tensor,
    num_locs: int, num_locs_upper: int = 0, BYTES_PER_TILE: int = 0,
    *, num_warps: int = 0, num_stages: int = 0,
) -> None:  # fmt: skip
    """Within each buffer, sets row `tgt_loc[i]` to what row `src_loc[i]` was before the call.

    `strides` has each buffer's row bytes. The arguments after `num_locs` are ignored.
    """
    _move(data_ptrs, strides, tgt_loc_ptr, src_loc_ptr, num_locs, 0)


def copy_all_layer_kv_cache_func(
    data_ptrs: Tensor, strides: Tensor, tgt_loc: Tensor, src_loc: Tensor,
    num_locs: int, num_locs_upper: int = 0, kv_copy_config: Mapping[str, int] | None = None,
) -> None:  # fmt: skip
    """As `copy_all_layer_kv_cache_tiled`. The config only helps to size the launch."""
    config = kv_copy_config or {}
    row_bytes = config.get("byte_tiles", 0) * config.get("bytes_per_tile", 0)
    _move(data_ptrs, strides, tgt_loc, src_loc, num_locs, row_bytes)
