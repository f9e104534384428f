"""Today's `sgl_kernel.kvcacheio`, whose sizes count bytes.

A suffix names the source's layout and then the destination's: `lf` is a buffer for each layer, `pf`
is [tokens, layers, item] and `ph` is [pages, heads, tokens, layers, item / heads]. A `*_layers`
tensor holds one address for each layer. The direct forms take lists of tensors, and their `pf` is
[pages, layers, page_size, ...].
"""

from collections.abc import Sequence

from torch import Tensor

from kvferry.ops._library import operator, widened

__all__ = [
    "transfer_kv_all_layer",
    "transfer_kv_all_layer_direct_lf_pf",
    "transfer_kv_all_layer_lf_pf",
    "transfer_kv_all_layer_lf_ph",
    "transfer_kv_all_layer_mla",
    "transfer_kv_all_layer_mla_lf_pf",
    "transfer_kv_direct",
    "transfer_kv_per_layer",
    "transfer_kv_per_layer_direct_pf_lf",
    "transfer_kv_per_layer_mla",
    "transfer_kv_per_layer_mla_pf_lf",
    "transfer_kv_per_layer_pf_lf",
    "transfer_kv_per_layer_ph_lf",
]

_per_layer = operator("hicache_transfer_kv_per_layer")
_per_layer_pf_lf = operator("hicache_transfer_kv_per_layer_pf_lf")
_per_layer_ph_lf = operator("hicache_transfer_kv_per_layer_ph_lf")
_all_layer = operator("hicache_transfer_kv_all_layer", follows_addresses=True)
_all_layer_lf_pf = operator("hicache_transfer_kv_all_layer_lf_pf", follows_addresses=True)
_all_layer_lf_ph = operator("hicache_transfer_kv_all_layer_lf_ph", follows_addresses=True)
_per_layer_mla = operator("hicache_transfer_kv_per_layer_mla")
_per_layer_mla_pf_lf = operator("hicache_transfer_kv_per_layer_mla_pf_lf")
_all_layer_mla = operator("hicache_transfer_kv_all_layer_mla", follows_addresses=True)
_all_layer_mla_lf_pf = operator("hicache_transfer_kv_all_layer_mla_lf_pf", follows_addresses=True)
_direct = operator("hicache_transfer_kv_direct")
_per_layer_direct_pf_lf = operator("hicache_transfer_kv_per_layer_direct_pf_lf")
_all_layer_direct_lf_pf = operator("hicache_transfer_kv_all_layer_direct_lf_pf")


def transfer_kv_per_layer(
    src_k: Tensor, dst_k: Tensor, src_v: Tensor, dst_v: Tensor,
    src_indices: Tensor, dst_indices: Tensor,
    item_size: int,
    block_quota: int = 2, num_warps_per_block: int = 32,
) -> None:  # fmt: skip
    """Copies K and V rows of one layer."""
    _per_layer(
        src_k, dst_k, src_v, dst_v, src_indices, dst_indices,
        item_size, block_quota, num_warps_per_block,
    )  # fmt: skip


def transfer_kv_per_layer_pf_lf(
    src_k: Tensor, dst_k: Tensor, src_v: Tensor, dst_v: Tensor,
    src_indices: Tensor, dst_indices: Tensor,
    layer_id: int, item_size: int, src_layout_dim: int,
    block_quota: int = 2, num_warps_per_block: int = 32,
) -> None:  # fmt: skip
    """Copies one layer of page-first K and V into that layer's buffers."""
    _per_layer_pf_lf(
        src_k, dst_k, src_v, dst_v, src_indices, dst_indices,
        layer_id, item_size, src_layout_dim, block_quota, num_warps_per_block,
    )  # fmt: skip


def transfer_kv_per_layer_ph_lf(
    src_k: Tensor, dst_k: Tensor, src_v: Tensor, dst_v: Tensor,
    src_indices: Tensor, dst_indices: Tensor,
    layer_id: int, item_size: int, src_layout_dim: int, page_size: int, head_num: int,
    block_quota: int = 2, num_warps_per_block: int = 32,
) -> None:  # fmt: skip
    """Copies one layer of page-head K and V into that layer's buffers."""
    _per_layer_ph_lf(
        src_k, dst_k, src_v, dst_v, src_indices, dst_indices,
        layer_id, item_size, src_layout_dim, page_size, head_num, block_quota, num_warps_per_block,
    )  # fmt: skip


def transfer_kv_all_layer(
    src_k_layers: Tensor, dst_k_layers: Tensor, src_v_layers: Tensor, dst_v_layers: Tensor,
    src_indices: Tensor, dst_indices: Tensor,
    item_size: int, num_layers: int,
    block_quota: int = 2, num_warps_per_block: int = 32,
) -> None:  # fmt: skip
    """Copies K and V rows between the layers of pointer tables."""
    _all_layer(
        src_k_layers, dst_k_layers, src_v_layers, dst_v_layers, src_indices, dst_indices,
        item_size, num_layers, block_quota, num_warps_per_block,
    )  # fmt: skip


def transfer_kv_all_layer_lf_pf(
    src_k_layers: Tensor, dst_k: Tensor, src_v_layers: Tensor, dst_v: Tensor,
    src_indices: Tensor, dst_indices: Tensor,
    item_size: int, dst_layout_dim: int, num_layers: int,
    block_quota: int = 2, num_warps_per_block: int = 32,
) -> None:  # fmt: skip
    """Copies all layers into page-first K and V."""
    _all_layer_lf_pf(
        src_k_layers, dst_k, src_v_layers, dst_v, src_indices, dst_indices,
        item_size, dst_layout_dim, num_layers, block_quota, num_warps_per_block,
    )  # fmt: skip


def transfer_kv_all_layer_lf_ph(
    src_k_layers: Tensor, dst_k: Tensor, src_v_layers: Tensor, dst_v: Tensor,
    src_indices: Tensor, dst_indices: Tensor,
    item_size: int, dst_layout_dim: int, num_layers: int, page_size: int, head_num: int,
    block_quota: int = 2, num_warps_per_block: int = 32,
) -> None:  # fmt: skip
    """Copies all layers into page-head K and V."""
    _all_layer_lf_ph(
        src_k_layers, dst_k, src_v_layers, dst_v, src_indices, dst_indices,
        item_size, dst_layout_dim, num_layers, page_size, head_num,
        block_quota, num_warps_per_block,
    )  # fmt: skip


def transfer_kv_per_layer_mla(
    src: Tensor, dst: Tensor,
    src_indices: Tensor, dst_indices: Tensor,
    item_size: int,
    block_quota: int = 2, num_warps_per_block: int = 32,
) -> None:  # fmt: skip
    """As `transfer_kv_per_layer`, for one buffer."""
    _per_layer_mla(src, dst, src_indices, dst_indices, item_size, block_quota, num_warps_per_block)


def transfer_kv_per_layer_mla_pf_lf(
    src: Tensor, dst: Tensor,
    src_indices: Tensor, dst_indices: Tensor,
    layer_id: int, item_size: int, src_layout_dim: int,
    block_quota: int = 2, num_warps_per_block: int = 32,
) -> None:  # fmt: skip
    """As `transfer_kv_per_layer_pf_lf`, for one buffer."""
    _per_layer_mla_pf_lf(
        src, dst, src_indices, dst_indices,
        layer_id, item_size, src_layout_dim, block_quota, num_warps_per_block,
    )  # fmt: skip


def transfer_kv_all_layer_mla(
    src_layers: Tensor, dst_layers: Tensor,
    src_indices: Tensor, dst_indices: Tensor,
    item_size: int, num_layers: int,
    block_quota: int = 2, num_warps_per_block: int = 32,
) -> None:  # fmt: skip
    """As `transfer_kv_all_layer`, for one buffer."""
    _all_layer_mla(
        src_layers, dst_layers, src_indices, dst_indices,
        item_size, num_layers, block_quota, num_warps_per_block,
    )  # fmt: skip


def transfer_kv_all_layer_mla_lf_pf(
    src_layers: Tensor, dst: Tensor,
    src_indices: Tensor, dst_indices: Tensor,
    item_size: int, dst_layout_dim: int, num_layers: int,
    block_quota: int = 2, num_warps_per_block: int = 32,
) -> None:  # fmt: skip
    """As `transfer_kv_all_layer_lf_pf`, for one buffer."""
    _all_layer_mla_lf_pf(
        src_layers, dst, src_indices, dst_indices,
        item_size, dst_layout_dim, num_layers, block_quota, num_warps_per_block,
    )  # fmt: skip


def transfer_kv_direct(
    src_layers: Sequence[Tensor], dst_layers: Sequence[Tensor],
    src_indices: Tensor, dst_indices: Tensor, page_size: int,
) -> None:  # fmt: skip
    """Sets `dst_layers[j][dst_indices[i]]` to `src_layers[j][src_indices[i]]`, in order."""
    _direct(src_layers, dst_layers, widened(src_indices), widened(dst_indices), page_size)


def transfer_kv_per_layer_direct_pf_lf(
    src_ptrs: Sequence[Tensor], dst_ptrs: Sequence[Tensor],
    src_indices: Tensor, dst_indices: Tensor, layer_id: int, page_size: int,
) -> None:  # fmt: skip
    """Copies whole pages of the layers from `layer_id` on. `dst_ptrs` has all K, then all V."""
    indices = widened(src_indices), widened(dst_indices)
    _per_layer_direct_pf_lf(src_ptrs, dst_ptrs, *indices, layer_id, page_size)


def transfer_kv_all_layer_direct_lf_pf(
    src_ptrs: Sequence[Tensor], dst_ptrs: Sequence[Tensor],
    src_indices: Tensor, dst_indices: Tensor, page_size: int,
) -> None:  # fmt: skip
    """Copies whole pages of all layers. `src_ptrs` has all K, then all V."""
    indices = widened(src_indices), widened(dst_indices)
    _all_layer_direct_lf_pf(src_ptrs, dst_ptrs, *indices, page_size)
