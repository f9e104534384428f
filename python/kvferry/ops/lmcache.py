"""LMCache's memory kernels, between its buffers and an engine's pages.

A negative slot leaves its token out, and the rows of the others do not shift.
"""

import enum

import torch
from torch import Tensor

from kvferry.ops._library import operator

__all__ = [
    "EngineKVFormat",
    "TransferDirection",
    "lmcache_memcpy_async",
    "load_and_reshape_flash",
    "multi_layer_kv_transfer",
    "multi_layer_kv_transfer_unilateral",
    "reshape_and_cache_back_flash",
    "single_layer_kv_transfer",
    "single_layer_kv_transfer_sgl",
]

_multi_layer = operator("multi_layer_kv_transfer", follows_addresses=True)
_unilateral = operator("multi_layer_kv_transfer_unilateral", follows_addresses=True)
_single_layer = operator("single_layer_kv_transfer")
_single_layer_sgl = operator("single_layer_kv_transfer_sgl")
_load_flash = operator("load_and_reshape_flash")
_cache_back_flash = operator("reshape_and_cache_back_flash")
_memcpy = operator("lmcache_memcpy_async", follows_addresses=True)


class TransferDirection(enum.IntEnum):
    """H2D is from LMCache's buffer to the engine's cache, wherever either lies."""

    H2D = 0
    D2H = 1


class EngineKVFormat(enum.IntEnum):
    """An engine's layout, in memory order. `_X_` separates lists from the tensors in them."""

    NB_NL_TWO_BS_NH_HS = 0
    NL_X_TWO_NB_BS_NH_HS = 1
    NL_X_NB_TWO_BS_NH_HS = 2
    NL_X_NB_BS_HS = 3
    TWO_X_NL_X_NBBS_NH_HS = 4
    NL_X_NBBS_ONE_HS = 5
    NL_X_TWO_NB_NH_BS_HS = 6
    NL_X_NB_TWO_NH_BS_HS = 7
    NB_NL_TWO_NH_BS_HS = 8
    TWO_X_NL_X_NB_BS_NH_HS = 9
    NL_X_NB_NH_BS_TWO_HS = 10
    NL_X_NB_BS_NH_TWO_HS = 11
    NL_X_NB_NH_BS_CS = 12
    NL_X_NB_BS_NH_CS = 13
    NL_X_NB_BSV_BSS = 14


GPUKVFormat = EngineKVFormat


def _cuda_index(paged_memory_device: torch.device | str | int) -> int:
    device = torch.device(paged_memory_device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"paged_memory_device must be the CPU or a CUDA GPU, not {device}")
    if device.type == "cpu":
        return -1
    return torch.cuda.current_device() if device.index is None else device.index


def multi_layer_kv_transfer(
    key_value: Tensor, key_value_ptrs: Tensor, slot_mapping: Tensor,
    paged_memory_device: torch.device | str | int, page_buffer_size: int,
    direction: TransferDirection, engine_kv_format: EngineKVFormat,
    block_size: int = 0, head_size: int = 0, skip_prefix_n_tokens: int = 0,
    block_stride_elems: int = 0,
) -> None:  # fmt: skip
    """Pairs `key_value`, [planes, layers, tokens, row], with the layers at `key_value_ptrs`.

    Args:
        page_buffer_size: The slots in a layer.
        head_size: In elements. In formats 10 and 12 it is that of K alone, half a packed head.
        block_stride_elems: The distance between blocks in formats 3 and 10 to 14. 0 is dense.
    """
    _multi_layer(
        key_value, key_value_ptrs, slot_mapping, _cuda_index(paged_memory_device),
        page_buffer_size, int(direction), int(engine_kv_format),
        block_size, head_size, skip_prefix_n_tokens, block_stride_elems,
    )  # fmt: skip


def multi_layer_kv_transfer_unilateral(
    key_value: Tensor, key_value_ptrs: Tensor, slot_mapping: Tensor,
    paged_memory_device: torch.device | str | int, page_buffer_size: int,
    direction: TransferDirection, engine_kv_format: EngineKVFormat,
) -> None:  # fmt: skip
    """As `multi_layer_kv_transfer`, for a table of all K layers and then all V layers."""
    _unilateral(
        key_value, key_value_ptrs, slot_mapping, _cuda_index(paged_memory_device),
        page_buffer_size, int(direction), int(engine_kv_format),
    )  # fmt: skip


def single_layer_kv_transfer(
    lmc_key_value_cache: Tensor, vllm_key_value_cache: Tensor, slot_mapping: Tensor,
    direction: TransferDirection, engine_kv_format: EngineKVFormat, token_major: bool = False,
) -> None:  # fmt: skip
    """Pairs a buffer of [2, tokens, row], or [tokens, 2, row] if `token_major`, with one layer."""
    _single_layer(
        lmc_key_value_cache, vllm_key_value_cache, slot_mapping,
        int(direction), int(engine_kv_format), token_major,
    )  # fmt: skip


def single_layer_kv_transfer_sgl(
    lmc_key_value_cache: Tensor, sgl_key_cache: Tensor, sgl_value_cache: Tensor,
    slot_mapping: Tensor, direction: TransferDirection, token_major: bool = False,
) -> None:  # fmt: skip
    """As `single_layer_kv_transfer`, for K and V of [blocks, block_size, heads, head_size]."""
    caches = sgl_key_cache, sgl_value_cache
    _single_layer_sgl(lmc_key_value_cache, *caches, slot_mapping, int(direction), token_major)


def load_and_reshape_flash(
    key_value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, layer_idx: int
) -> None:
    """Fills one layer of `key_value`, [2, layers, tokens, row], from the caches."""
    _load_flash(key_value, key_cache, value_cache, slot_mapping, layer_idx)


def reshape_and_cache_back_flash(
    key_value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, layer_idx: int
) -> None:
    """The reverse of `load_and_reshape_flash`."""
    _cache_back_flash(key_value, key_cache, value_cache, slot_mapping, layer_idx)


def lmcache_memcpy_async(
    dest: int, src: int, nbytes: int, direction: TransferDirection,
    host_buffer_offset: int, host_buffer_alignments: int,
) -> None:  # fmt: skip
    """Copies between raw addresses, in pieces that each stay within one chunk of the host's pool.

    Args:
        host_buffer_offset: Where the host's address lies in its pool. It is added to nothing.
        host_buffer_alignments: The size of a chunk, a power of two.
    """
    _memcpy(dest, src, nbytes, int(direction), host_buffer_offset, host_buffer_alignments)
