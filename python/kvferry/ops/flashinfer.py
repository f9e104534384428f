"""FlashInfer's page operators.

Request `r` owns the pages `kv_indices[kv_indptr[r]:kv_indptr[r + 1]]`, and row `i` goes to position
`positions[i]` of request `batch_indices[i]`. Of `kv_last_page_len` only the length is used.
"""

from torch import Tensor

from kvferry._native import ArgumentError
from kvferry.ops._library import operator, widened

__all__ = [
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "block_sparse_indices_to_vector_sparse_offsets",
]

_append = operator("append_paged_kv_cache")
_append_mla = operator("append_paged_mla_kv_cache")
_expand = operator("block_sparse_indices_to_vector_sparse_offsets")

_LAYOUTS = {"NHD": 0, "HND": 1}


def append_paged_kv_cache(
    append_key: Tensor, append_value: Tensor, batch_indices: Tensor, positions: Tensor,
    paged_kv_cache: Tensor | tuple[Tensor, Tensor],
    kv_indices: Tensor, kv_indptr: Tensor, kv_last_page_len: Tensor, kv_layout: str = "NHD",
) -> None:  # fmt: skip
    """Appends rows of [nnz, heads, head_size].

    Args:
        paged_kv_cache: K and V, or one tensor with both along dimension 1. Each is
            [pages, page_size, heads, head_size] for "NHD" and [pages, heads, page_size, head_size]
            for "HND". Without that axis, the page size is 1.
    """
    layout = _LAYOUTS.get(kv_layout)
    if layout is None:
        raise KeyError(f'kv_layout must be "NHD" or "HND", not {kv_layout!r}')
    if isinstance(paged_kv_cache, tuple):
        if [isinstance(part, Tensor) for part in paged_kv_cache] != [True, True]:
            raise ArgumentError("paged_kv_cache, as a tuple, must be two tensors: K and V")
        caches = list(paged_kv_cache)
    elif isinstance(paged_kv_cache, Tensor):
        caches = [paged_kv_cache]
    else:
        kind = type(paged_kv_cache).__name__
        raise KeyError(f"paged_kv_cache must be a tensor or a tuple of two, not {kind}")
    _append(
        append_key, append_value, widened(batch_indices), widened(positions), caches,
        widened(kv_indices), widened(kv_indptr), kv_last_page_len, layout,
    )  # fmt: skip


def append_paged_mla_kv_cache(
    append_ckv: Tensor, append_kpe: Tensor, batch_indices: Tensor, positions: Tensor,
    ckv_cache: Tensor, kpe_cache: Tensor,
    kv_indices: Tensor, kv_indptr: Tensor, kv_last_page_len: Tensor,
) -> None:  # fmt: skip
    """Appends rows of [nnz, width] to caches of [pages, page_size, width]."""
    _append_mla(
        append_ckv, append_kpe, widened(batch_indices), widened(positions), ckv_cache, kpe_cache,
        widened(kv_indices), widened(kv_indptr), kv_last_page_len,
    )  # fmt: skip


def block_sparse_indices_to_vector_sparse_offsets(
    block_sparse_indices: Tensor, block_sparse_indptr: Tensor,
    vector_sparse_offsets: Tensor, vector_sparse_indptr: Tensor, kv_lens: Tensor,
    stride_block: int, stride_n: int, block_size: int,
) -> Tensor:  # fmt: skip
    """Expands a page table to `page * stride_block + entry * stride_n` for each token.

    Returns `vector_sparse_offsets`. With a `block_size` of 1 that stays unwritten, and the result
    is `block_sparse_indices * stride_block`.
    """
    if block_size == 1:
        return block_sparse_indices if stride_block == 1 else block_sparse_indices * stride_block
    batch_size = max(block_sparse_indptr.numel() - 1, 0)
    _expand(
        block_sparse_indices, block_sparse_indptr, vector_sparse_offsets, vector_sparse_indptr,
        kv_lens, stride_block, stride_n, batch_size, block_size,
    )  # fmt: skip
    return vector_sparse_offsets
