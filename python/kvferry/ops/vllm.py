"""The cache operators of vLLM 0.36's `vllm._custom_ops`.

The stores take one token for each entry of `slot_mapping`; the inputs may have more, as padding. A
negative slot leaves its token out. Of two tokens with one slot, a GPU may keep bytes of either.
"""

from torch import Tensor

from kvferry.ops._library import BlockMapping, as_mapping, as_scale, operator

__all__ = ["concat_and_cache_mla", "reshape_and_cache_flash", "swap_blocks"]

_reshape_and_cache_flash = operator("vllm_reshape_and_cache_flash")
_concat_and_cache_mla = operator("vllm_concat_and_cache_mla")
_swap_blocks = operator("vllm_swap_blocks")


def reshape_and_cache_flash(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor,
    kv_cache_dtype: str, k_scale: Tensor | float, v_scale: Tensor | float,
) -> None:  # fmt: skip
    """Stores [tokens, heads, head_size] in [blocks, block_size, heads, head_size], of any strides.

    Args:
        kv_cache_dtype: "auto", "float16" and "bfloat16" store the input as it is. "fp8", "fp8_e4m3"
            and "fp8_e5m2" store `fp8(x / scale)`, saturated, in caches of uint8 or of that type.
        k_scale, v_scale: One float32, or one for each head. On the GPU, the kernel reads them.
    """
    _reshape_and_cache_flash(
        key, value, key_cache, value_cache, slot_mapping,
        kv_cache_dtype, as_scale(k_scale, "k_scale"), as_scale(v_scale, "v_scale"),
    )  # fmt: skip


def concat_and_cache_mla(
    kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor,
    kv_cache_dtype: str, scale: Tensor | float, skip_scale: bool = False,
) -> None:  # fmt: skip
    """Stores each token's `kv_c` and then its `k_pe` in a row of [blocks, block_size, width].

    Args:
        kv_cache_dtype: As for `reshape_and_cache_flash`, or "fp8_ds_mla". A row of that has 512
            e4m3, a float32 scale for each 128 of them, and 64 elements of `k_pe` as they are. If
            `k_pe` has no columns, the last are zeros or the row ends before them.
        scale: One float32. "fp8_ds_mla" finds its own.
        skip_scale: Takes the scale to be 1.
    """
    _concat_and_cache_mla(
        kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, as_scale(scale, "scale"), skip_scale
    )


def swap_blocks(
    src: Tensor, dst: Tensor, block_size_in_bytes: int, block_mapping: BlockMapping
) -> None:
    """Copies block `s` of `src` to block `d` of `dst` for each pair (s, d), in order.

    Blocks follow each other from a tensor's first byte, whatever its shape and dtype. A copy to or
    from pinned memory is queued, and not waited for.
    """
    _swap_blocks(src, dst, block_size_in_bytes, as_mapping(block_mapping))
